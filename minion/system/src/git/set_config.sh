# Sets a key to the lines of stdin. `git config` takes a value only on its command line, which every
# user can read, so it sets a placeholder in a copy, and the shell's own printf replaces that.
set -e
scope=$1 action=$2 key=$3 placeholder=$4
if [ "$scope" = --local ]; then
    file=$(git rev-parse --git-path config)
else
    file=$HOME/.gitconfig other=${XDG_CONFIG_HOME:-$HOME/.config}/git/config
    [ -r "$file" ] || [ ! -r "$other" ] || file=$other
    file=${GIT_CONFIG_GLOBAL:-$file}
fi
[ ! -L "$file" ] || file=$(readlink -f -- "$file")

# The copy is git's own lock file.
copy=$file.lock
(
    [ ! -e "$file" ] || umask 077
    set -C
    : >"$copy"
)
trap 'rm -f -- "$copy"' EXIT
trap 'exit 1' HUP INT TERM
[ ! -e "$file" ] || cp -p -- "$file" "$copy"

while IFS= read -r value; do
    git config --file "$copy" "$action" -- "$key" "$placeholder"
    action=--add
    text=$(cat -- "$copy" && echo .)
    text=${text%.}
    printf '%s%s%s' "${text%%"$placeholder"*}" "$value" "${text#*"$placeholder"}" >"$copy"
done
mv -f -- "$copy" "$file"
trap - EXIT
