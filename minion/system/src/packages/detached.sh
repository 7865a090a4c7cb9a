# Runs its arguments, a package manager, although whoever started it may be gone before the end.
# Package scripts and hooks die when they write to a closed pipe, so the output waits in unlinked files.
trap : HUP INT TERM
# Other jobs leave a temporary directory alone while the process in its `.pid` runs.
for word; do
    case $word in /*/.brine-tmp-*/package.*) printf %s $$ >"${word%/*}/.pid" ;; esac
done
out=$(mktemp) && err=$(mktemp) || exit
exec 3>"$out" 4<"$out" 5>"$err" 6<"$err"
rm -f "$out" "$err"
"$@" >&3 2>&5 3>&- 4<&- 5>&- 6<&-
status=$?
# apt skips the hook that sets the holds if an earlier hook has failed.
[ $status = 0 ] || [ -z "$BRINE_HOLDS" ] || sh -c "$BRINE_HOLD_HOOK" >/dev/null 2>&1
cat <&4
cat <&6 >&2
exit $status
