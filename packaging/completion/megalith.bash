# shellcheck shell=bash
# Megalith lists its own commands, flags and choices. Where it has none, bash offers files.
_megalith() {
  mapfile -t COMPREPLY < <("${1/#\~/$HOME}" --complete "${COMP_WORDS[@]:1:COMP_CWORD-1}" "$2" 2>/dev/null)
}
complete -o default -F _megalith megalith
