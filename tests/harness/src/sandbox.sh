# Process 1 of new namespaces. It lays an overlay over the host's root, moves into it, gives up what
# could reach the host, and becomes the program that its arguments name.
# Environment: FOLDER, an empty folder; PROGRAMS, Brine's programs; CAPABILITIES, those to keep.
set -eu
[ $$ = 1 ]
mount -t tmpfs tmpfs "$FOLDER"
cd "$FOLDER"
mkdir upper work root
mount -t overlay overlay -o lowerdir=/,upperdir=upper,workdir=work root
cd root

mount -t proc proc proc
for switches in proc/sys proc/sysrq-trigger; do
    [ ! -e $switches ] || mount --bind -o ro $switches $switches
done
mount -t sysfs -o ro sysfs sys
for folder in dev run; do mount -t tmpfs -o mode=755 tmpfs $folder; done
mkdir dev/pts dev/shm run/lock run/programs
for folder in tmp dev/shm run/lock; do mount -t tmpfs tmpfs $folder; done
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
for device in null zero full random urandom tty; do cp -a /dev/$device dev/; done
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
mount --bind -o ro "$PROGRAMS" run/programs
ip link set lo up
hostname web1
echo web1 >etc/hostname
echo 127.0.0.1 localhost web1 >etc/hosts

mkdir run/host
pivot_root . run/host
umount --lazy /run/host
rmdir /run/host
cd /

# Nothing of the host's starts at boot, and apt knows none of its sources.
rm -rf /etc/systemd/system/* /lib/systemd/system/*.wants /lib/systemd/system-generators/* \
    /etc/apt/sources.list /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/* /var/lib/apt/lists/* \
    /var/spool/cron/crontabs/* /usr/sbin/policy-rc.d /var/lib/man-db/auto-update
[ "$1" = sleep ] || mount -t cgroup2 cgroup2 /sys/fs/cgroup
touch /run/throwaway
exec setpriv --pdeathsig keep --bounding-set "$CAPABILITIES" env -i container=brine "$@"
