function __megalith_candidates
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    megalith --complete $words[2..] "$word" 2>/dev/null
end
complete -c megalith -a '(__megalith_candidates)'
