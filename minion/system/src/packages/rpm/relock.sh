# Runs its arguments, an installation, with the locks of $BRINE_LOCKED lifted. They are then set
# again, on the new versions. The packages in $BRINE_UNLOCKED get a lock if it succeeded.
set -f
[ -z "$BRINE_LOCKED" ] || $BRINE_UNLOCK $BRINE_LOCKED >/dev/null || exit
"$@"
status=$?
[ $status = 0 ] || BRINE_UNLOCKED=
[ -z "$BRINE_LOCKED$BRINE_UNLOCKED" ] || $BRINE_LOCK $BRINE_LOCKED $BRINE_UNLOCKED >/dev/null || exit
exit $status
