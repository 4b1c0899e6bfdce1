function __megalith_candidates
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    set -l program (string replace -r '^~' $HOME -- $words[1])
    command -q $program; and $program --complete $words[2..] "$word" 2>/dev/null
end
# Where Megalith has nothing to offer, fish offers files.
complete -c megalith -f -n 'count (__megalith_candidates) >/dev/null' -a '(__megalith_candidates)'
