#compdef megalith
local -a found=(${(f)"$(${~words[1]} --complete "${(@)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)"})
if (($#found)); then compadd -a found; else compset -P '--*='; _files; fi
