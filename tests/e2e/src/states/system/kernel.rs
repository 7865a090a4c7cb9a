//! The states that change the kernel. Sysctls, mounts and the packet filter are those of the
//! sandbox's own namespaces. Swap and modules have no namespace, so scripts stand in for their
//! programs.

use brine_harness::{Outcome, Privilege, Sandbox, require};
use serde_json::{Value, json};

use super::{Host, declare, matches_subset};

/// A host on which states have a privilege.
struct Privileged {
    host: Host,
    privilege: Privilege,
    /// A script that prints what the states change.
    observe: &'static str,
}

impl Privileged {
    fn call(&self, words: &[&str]) -> Value {
        let mut command =
            self.host.privileged(self.privilege, &format!("{}/brine-call", Sandbox::PROGRAMS));
        command.args(["-c", "/tmp/brine", "--local", "--out=json"]).args(words);
        Outcome::of(&mut command).json()["local"].take()
    }

    #[track_caller]
    fn apply(&self, state: &str, test: bool) -> Value {
        self.host.write("/tmp/salt/case.sls", &declare("it", state));
        let all = self.call(&["state.apply", "case", &format!("test={test}")]);
        all.as_object().and_then(|all| all.values().next()).unwrap_or(&all).clone()
    }

    fn observed(&self) -> String {
        self.host.privileged_sh(self.privilege, self.observe)
    }

    /// As [`Host::assert_converges`]. Afterwards the observation contains `expected`.
    #[track_caller]
    fn assert_converges(&self, state: &str, changes: Value, expected: &str) {
        let before = self.observed();
        let foreseen = self.apply(state, true);
        assert!(foreseen.is_object() && foreseen["result"].is_null(), "{state}: {foreseen:#}");
        assert_eq!(self.observed(), before, "test mode changed something: {state}");
        let done = self.apply(state, false);
        assert!(
            done["result"] == true && matches_subset(&done["changes"], &changes),
            "{state}: {done:#}"
        );
        let after = self.observed();
        assert!(after.contains(expected), "{state}: {after}");
        let again = self.apply(state, true);
        assert!(again["result"] == true && again["changes"] == json!({}), "{state}: {again:#}");
    }

    #[track_caller]
    fn assert_all_fail(&self, table: &[(&str, &str)]) {
        let before = self.observed();
        for (state, message) in table {
            let done = self.apply(state, false);
            let said = done["comment"].as_str().is_some_and(|comment| comment.contains(message));
            assert!(done["result"] == false && said, "{state}: expected {message:?}: {done:#}");
        }
        assert_eq!(self.observed(), before);
    }
}

fn install_script(host: &Host, path: &str, script: &str) {
    host.write(path, &format!("#!/bin/sh -e\n{script}\n"));
    host.sh(&format!("chmod +x {path}"));
}

#[test]
fn a_sysctl_is_set_now_and_saved_only_if_the_kernel_takes_it() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.allow_ipv4_sysctls();
    host.write(
        "/etc/sysctl.conf",
        "# net.ipv4.ip_default_ttl = 1\nnet/ipv4/ip_default_ttl=2\n; end\n",
    );
    let ttl = "sysctl.present name: net.ipv4.ip_default_ttl, value: 77";
    let (changes, proof) =
        (json!({"net.ipv4.ip_default_ttl": 77}), "test $(sysctl -n net.ipv4.ip_default_ttl) = 77");
    host.assert_converges(ttl, changes.clone(), proof);
    assert_eq!(
        host.sh("cat /etc/sysctl.conf"),
        "# net.ipv4.ip_default_ttl = 1\nnet.ipv4.ip_default_ttl = 77\n; end"
    );
    host.assert_answers(&[
        ("sysctl.assign net.ipv4.ip_default_ttl 5", json!({"net.ipv4.ip_default_ttl": "5"})),
        ("sysctl.get net.ipv4.ip_default_ttl", json!("5")),
        ("sysctl.show", json!({"net.ipv4.ip_default_ttl": "5"})),
        ("sysctl.show /etc/sysctl.conf", json!({"net.ipv4.ip_default_ttl": "77"})),
    ]);
    host.assert_converges(ttl, changes, proof);
    host.assert_converges(
        "sysctl.present name: net.ipv4.ip_local_port_range, value: 2000  3000, config: /etc/new.d/a.conf",
        json!({"net.ipv4.ip_local_port_range": "2000  3000"}),
        "grep -P '^2000\\t3000$' /proc/sys/net/ipv4/ip_local_port_range; sysctl -p /etc/new.d/a.conf",
    );
    host.assert_all_fail(&[
        ("sysctl.present name: net.ipv4.ip_default_ttl, value: 999", "Invalid argument"),
        ("sysctl.present name: net.ipv4.none, value: 1", "the kernel has no parameter"),
        ("sysctl.present name: net/../../../etc/hosts, value: 1", "not a kernel parameter"),
        (
            r#"sysctl.present name: net.ipv4.ip_default_ttl, value: "1\nnet.ipv4.ip_forward=1""#,
            "one line",
        ),
    ]);
}

#[test]
fn mounts_and_the_fstab_follow_their_states() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    let others =
        "# disks\nUUID=1  /  ext4  errors=remount-ro 0 1 # root\ntmpfs /other tmpfs defaults\n";
    host.write("/etc/fstab", others);
    let observe =
        "findmnt -rno TARGET,OPTIONS | grep ^/srv || true; findmnt -srno SOURCE,TARGET,OPTIONS";
    let root = Privileged { host, privilege: Privilege::Mounts, observe };
    let cache =
        |rest: &str| format!("mount.mounted name: /srv/a b/, fstype: tmpfs, mkmnt: true, {rest}");
    root.assert_converges(
        &cache("device: tmpfs, opts: 'size=1M,mode=0750,noexec,nofail,x-a=b c'"),
        json!({"mount": true, "persist": "new"}),
        r"tmpfs /srv/a\x20b size=1M,mode=0750,noexec,nofail,x-a=b\x20c",
    );
    root.host.sh("touch '/srv/a b/kept'");
    root.assert_converges(
        &cache("device: none, opts: [size=2m, nosuid]"),
        json!({"umount": "Forced remount because options (mode=0750,noexec,nosuid,size=2m) changed", "persist": "update"}),
        r"/srv/a\x20b rw,nosuid,relatime,size=2048k",
    );
    let unchangeable =
        root.apply(&cache("device: none, opts: [size=2m, nosuid, uid=1], persist: false"), false);
    assert!(
        unchangeable["warnings"].to_string().contains("does not list uid=1"),
        "{unchangeable:#}"
    );
    root.host.sh("ln -s '/srv/a b' /tmp/link; chown -h nobody /tmp/link");
    root.assert_all_fail(&[
        ("mount.unmounted name: /tmp/link", "is not followed"),
        ("mount.mounted name: /tmp/link, device: other, fstype: ramfs", "is not followed"),
        (
            "mount.mounted name: /mnt, device: /tmp/link, fstype: none, opts: bind",
            "is not followed",
        ),
    ]);
    let bind = "mount.mounted name: /srv/bound, fstype: none, mkmnt: true, persist: false";
    root.assert_converges(
        &format!("{bind}, device: /srv/a b, opts: bind"),
        json!({"mount": true}),
        "/srv/bound rw,nosuid",
    );
    root.assert_converges(
        &format!("{bind}, device: /srv/a b, opts: [bind, ro]"),
        json!({"umount": "Forced remount because options (ro) changed"}),
        "/srv/bound ro,nosuid",
    );
    root.host.sh("ln -s '/srv/a b/kept' /srv/link");
    root.assert_all_fail(&[
        ("file.rename name: /srv/bound/kept, source: /srv/a b/kept, force: true", "the same file"),
        ("file.rename name: /srv/a b/kept, source: /srv/link, force: true", "the same file"),
    ]);
    root.host.sh("test -e /srv/bound/kept");
    assert_eq!(root.call(&["mount.get_mount_from_path", "/srv/bound/kept"]), "/srv/bound");
    assert_eq!(root.call(&["mount.active"])["/srv/bound"]["fstype"], "tmpfs");
    assert_eq!(root.call(&["mount.fstab"])["/"]["opts"], json!(["errors=remount-ro"]));
    root.assert_all_fail(&[
        (&format!("{bind}, device: /srv/none, opts: bind"), "stays mounted"),
        (&format!("{bind}, device: UUID=none"), "stays mounted"),
        (&cache(r#"device: tmpfs, opts: "ro 0 0\n/dev/x /y""#), "one line"),
        (&cache(r"device: tmpfs, opts: 'ro\012x'"), "one line"),
        (&cache("device: --all"), "read as an option"),
        (&cache("device: tmpfs, config: /etc/none"), "/etc/none does not exist"),
        ("mount.mounted name: /srv/none, device: tmpfs, fstype: tmpfs", "set `mkmnt`"),
        ("mount.mounted name: /mnt, device: tmpfs, fstype: tmpfs, opts: size=x", "mount failed"),
    ]);
    root.assert_converges(
        &format!("{bind}, device: /tmp/salt, opts: bind"),
        json!({"mount": true}),
        "/srv/bound rw,relatime",
    );
    root.assert_converges("mount.unmounted name: /srv/bound", json!({"umount": true}), "");
    root.assert_converges(
        "mount.unmounted name: /srv/a b, persist: true",
        json!({"umount": true, "persist": "purged"}),
        "",
    );

    let entry = "name: scratch, fs_file: /srv/bound";
    root.assert_converges(
        &format!("mount.fstab_present {entry}, fs_vfstype: tmpfs, fs_mntops: [nodev]"),
        json!({"persist": "new"}),
        "/srv/bound rw,nodev",
    );
    root.host.assert_unchanged(&format!(
        "mount.fstab_present {entry}, fs_vfstype: ramfs, not_change: true"
    ));
    root.assert_converges(
        &format!("mount.fstab_absent {entry}"),
        json!({"persist": "removed"}),
        "",
    );
    assert_eq!(root.host.sh("cat /etc/fstab"), others.trim());
    root.assert_converges(
        "mount.fstab_present name: UUID=1, fs_file: /, fs_vfstype: ext4, fs_passno: 1",
        json!({"persist": "change"}),
        "UUID=1 / defaults",
    );
    root.host.sh("grep '0 1 # root$' /etc/fstab");
    root.assert_converges(
        "mount.fstab_present name: /dev/new, fs_file: /, fs_vfstype: ext4",
        json!({"persist": "change"}),
        "/dev/new / defaults\ntmpfs /other",
    );
    root.host.sh("! grep UUID=1 /etc/fstab");

    install_script(
        &root.host,
        "/sbin/mount.cifs",
        r#"echo "$PASSWD $*" >/tmp/helper; mount -t tmpfs "$1" "$2""#,
    );
    let share =
        "mount.mounted name: /mnt, device: //nas/a, fstype: cifs, opts: [user=a, password=secret]";
    assert_eq!(root.apply(share, false)["result"], true);
    root.host
        .sh("grep '^secret //nas/a /mnt -o rw,user=a' /tmp/helper; ! grep password /tmp/helper");
    let helper = r#"echo "$PASSWD $(cat "${4##*secretfile=}" 2>/dev/null) $*" > /tmp/helper; /bin/mount -t tmpfs none "$2""#;
    install_script(
        &root.host,
        "/usr/local/bin/mount",
        r#"echo "$@" >> /tmp/words; exec /bin/mount "$@""#,
    );
    for (fstype, opts, received) in [
        ("cifs", "password=s3cret,,x,ro", "^s3cret,x .* -o ro$"),
        ("cifs", "user=a%s3cret", "^s3cret .* -o rw,user=a[a-z,]*$"),
        ("ceph", "secret=s3cret", "^ s3cret .* -o rw,secretfile=[^,]*$"),
        ("other", "token=s3cret", " -o rw,token=s3cret$"),
    ] {
        install_script(&root.host, &format!("/sbin/mount.{fstype}"), helper);
        let state = format!(
            "mount.mounted name: /mnt, device: 'nas:/a', fstype: {fstype}, opts: '{opts}', persist: false"
        );
        let done = root.apply(&state, false);
        assert_eq!(done["result"], true, "{done:#}");
        root.host.sh(&format!("cat /tmp/helper; grep '{received}' /tmp/helper && grep -q /mnt /tmp/words && ! grep s3cret /tmp/words"));
    }

    install_script(&root.host, "/sbin/mount.nfs", r#"mount -t tmpfs "$@""#);
    let export = "mount.mounted name: /srv/nfs, device: 'nas:/b', fstype: nfs, mkmnt: true";
    root.assert_converges(export, json!({"mount": true, "persist": "new"}), "/srv/nfs rw");
    let changes = json!({"umount": "Forced unmount and mount because options (ro) changed"});
    root.assert_converges(&format!("{export}, opts: ro"), changes, "/srv/nfs ro");

    let watcher = "mount.mounted name: /srv/bound, device: scratch, fstype: tmpfs, persist: false, watch: [a]";
    let tree = declare("a", "test.succeed_with_changes name: a") + &declare("it", watcher);
    root.host.write("/tmp/salt/case.sls", &tree);
    let all = root.call(&["state.apply", "case"]);
    assert!(root.observed().contains("/srv/bound rw,relatime"), "{all:#}");
}

#[test]
fn swap_and_modules_are_activated_once_and_kept_for_the_next_boot() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.write("/tmp/swaps", "Filename Type Size Used Priority\n");
    host.privileged_sh(Privilege::Mounts, "mount --bind /tmp/swaps /proc/swaps");
    install_script(&host, "/usr/local/sbin/swapon", r#"echo "$2 file 1020 0 -2" >>/tmp/swaps"#);
    host.write("/etc/fstab", "/srv/link swap swap pri=5 0 0\n");
    host.sh("touch /srv/old /srv/new; ln -s old /srv/link");
    host.assert_converges(
        "mount.swap name: /srv/old",
        json!({"type": "file"}),
        "grep /srv/old /tmp/swaps",
    );
    host.assert_converges(
        "mount.swap name: /srv/new",
        json!({"size": "1020", "persist": "new"}),
        "grep /srv/new /tmp/swaps",
    );
    assert_eq!(
        host.sh("cat /etc/fstab"),
        "/srv/link swap swap pri=5 0 0\n/srv/new\t\tnone\tswap\tdefaults\t0 0"
    );

    host.sh("truncate -s 1M /srv/image; mkswap -qL spare /srv/image");
    host.assert_converges(
        "mount.fstab_present name: /srv/image, fs_file: none, fs_vfstype: swap, mount_by: label",
        json!({"persist": "new"}),
        "grep ^LABEL=spare /etc/fstab",
    );

    host.write("/tmp/modules", "Module Size Used by\n");
    host.write(
        &format!("/lib/modules/{}/modules.builtin", host.sh("uname -r")),
        "kernel/fs/built-in.ko\n",
    );
    install_script(&host, "/usr/local/sbin/lsmod", "cat /tmp/modules");
    install_script(&host, "/usr/local/sbin/rmmod", "sed -i /^br_filter/d /tmp/modules");
    let modprobe = r#"[ "$2" = br-filter ] || { echo not found >&2; exit 1; }
        printf 'br_filter 1 0\nbridge 2 1 br_filter\n' >>/tmp/modules"#;
    install_script(&host, "/usr/local/sbin/modprobe", modprobe);
    let saved =
        |text: &str| format!("test \"$(xargs </etc/modules-load.d/salt_managed.conf)\" = '{text}'");
    host.assert_unchanged("kmod.present name: built_in");
    host.assert_converges(
        "kmod.present mods: [br-filter, built_in], persist: true",
        json!({"br_filter": "loaded", "bridge": "loaded", "built_in": "loaded"}),
        &saved("br-filter built_in"),
    );
    host.assert_answers(&[
        ("kmod.mod_list", json!(["br_filter", "bridge"])),
        ("kmod.available", json!(["built_in"])),
    ]);
    host.assert_converges(
        "kmod.absent name: br_filter, persist: true",
        json!({"br_filter": "removed"}),
        &saved("#br-filter built_in"),
    );
    host.assert_all_fail(&[
        ("kmod.present name: none, persist: true", "not found"),
        ("kmod.absent name: built-in", "built into the kernel"),
        ("kmod.present name: -r", "no `-` in front"),
    ]);
}

#[test]
fn firewall_rules_are_added_once_and_saved() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    let listing = host.privileged(Privilege::Network, "iptables").arg("-S").output();
    require!(listing.is_ok_and(|it| it.status.success()), "iptables, and a kernel that has it");
    let observe = "iptables -S; iptables -t nat -S; ip6tables -S";
    let root = Privileged { host, privilege: Privilege::Network, observe };
    let changes = || json!({"locale": "it"});
    root.assert_converges("iptables.chain_present name: web", json!({"locale": "web"}), "-N web");
    let rule = r#"chain: INPUT, jump: web, source: '! 10.0.0.0/8', dports: [80, 443], proto: tcp,
        connstate: NEW, comment: 'a "b" -j DROP'"#;
    root.assert_converges(
        &format!("iptables.append {rule}, save: true"),
        changes(),
        r#"-A INPUT ! -s 10.0.0.0/8 -p tcp -m state --state NEW -m multiport --dports 80,443 -m comment --comment "a \"b\" -j DROP" -j web"#,
    );
    root.assert_converges(
        "iptables.insert chain: INPUT, position: -1, log-prefix: 'in: ', jump: LOG, protocol: tcp, syn: null",
        changes(),
        "SYN -j LOG --log-prefix \"in: \"\n-A INPUT ! -s",
    );
    root.assert_converges(
        "iptables.append rules: [{name: nat, table: nat, chain: POSTROUTING, o: eth0, jump: MASQUERADE},
            {name: six, family: ipv6, chain: INPUT, if: lo, match: recent, set: '', jump: ACCEPT}]",
        json!({"locale": ["nat", "six"]}),
        "-A POSTROUTING -o eth0 -j MASQUERADE",
    );
    root.assert_converges(
        "iptables.set_policy chain: FORWARD, policy: DROP, save: true",
        changes(),
        "-P FORWARD DROP",
    );
    assert_eq!(root.call(&["iptables.get_saved_policy", "filter", "FORWARD"]), "DROP");
    let input = root.call(&["iptables.get_saved_rules"])["filter"]["INPUT"].take();
    let expected = json!({"source": ["! 10.0.0.0/8"], "match": ["state", "multiport", "comment"], "destination-ports": ["80,443"]});
    assert!(matches_subset(&input["rules_comment"][r#"a "b" -j DROP"#], &expected), "{input:#}");
    assert_eq!(root.call(&["iptables.save"]), "The rules are already saved");
    assert_eq!(
        root.call(&["iptables.check", "nat", "POSTROUTING", "rule=-o eth0 -j MASQUERADE"]),
        true
    );
    assert_eq!(
        root.call(&[
            "iptables.build_rule",
            "jump=ACCEPT",
            "dport=20:21",
            "protocol=tcp",
            "comment=ftp"
        ]),
        r#"-p tcp --dport 20:21 -m comment --comment "ftp" --jump ACCEPT"#
    );
    root.assert_all_fail(&[
        ("iptables.append chain: INPUT, jump: -F", "its value has an option"),
        ("iptables.append chain: INPUT, source: 10.0.0.1 -j ACCEPT", "its value has an option"),
        ("iptables.append chain: INPUT, jump: none", "iptables failed"),
        ("iptables.delete chain: INPUT, jump: DROP, sorce: 10.0.0.1", "unknown option"),
        ("iptables.insert chain: INPUT, jump: DROP", "`position` is missing"),
        ("iptables.chain_absent name: web", "still jumps to web"),
        ("iptables.chain_absent name: INPUT", "built-in"),
    ]);
    root.assert_converges(&format!("iptables.delete {rule}"), changes(), "\"in: \"\n-P");
    root.assert_converges(
        "iptables.chain_absent name: web",
        json!({"locale": "web"}),
        "ACCEPT\n-A INPUT -p tcp",
    );
    root.assert_converges(
        "iptables.delete chain: INPUT, position: 1",
        changes(),
        "-P OUTPUT ACCEPT\n-P PREROUTING",
    );
    root.assert_converges(
        "iptables.flush table: nat",
        changes(),
        "-P POSTROUTING ACCEPT\n-P INPUT",
    );
    assert!(root.observed().contains("-A INPUT -i lo -m recent --set"));

    root.assert_converges(
        "iptables.append rules: [{name: a, chain: OUTPUT, jump: LOG, save: true, position: 1},
            {name: b, chain: OUTPUT, jump: ACCEPT}]",
        json!({"locale": ["a", "b"]}),
        "-A OUTPUT -j LOG\n-A OUTPUT -j ACCEPT",
    );
    root.host.sh("grep 'OUTPUT -j ACCEPT' /etc/iptables/rules.v4");
    root.host.privileged_sh(Privilege::Network, "iptables -A OUTPUT -j ACCEPT");
    root.assert_converges(
        "iptables.delete chain: OUTPUT, jump: ACCEPT",
        changes(),
        "-A OUTPUT -j LOG\n-P",
    );
    root.assert_converges(
        "iptables.append chain: INPUT, protocol: tcp, match: 'tcp,conntrack --ctstate NEW,RELATED',
            jump: REJECT --reject-with tcp-reset",
        changes(),
        "--ctstate NEW,RELATED -j REJECT --reject-with tcp-reset",
    );
}

#[test]
fn a_file_that_is_a_mount_point_is_written_in_place() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    let observe = "stat -c %a /tmp/hosts; cat /tmp/hosts; ls -A /etc /tmp | grep brine-.~ || true";
    let root = Privileged { host, privilege: Privilege::Mounts, observe };
    root.host.privileged_sh(
        Privilege::Mounts,
        "echo '10.0.0.1 a' > /tmp/hosts; mount --bind /tmp/hosts /etc/hosts
        mkdir /srv/ro; mount -t tmpfs none /srv/ro; touch /srv/ro/hosts
        mount -o remount,ro /srv/ro; mount --bind /tmp/hosts /srv/ro/hosts",
    );
    root.assert_converges(
        "host.present name: b, ip: 10.0.0.1",
        json!({"added": {"10.0.0.1": ["b"]}}),
        "10.0.0.1 a b",
    );
    for (name, mode) in [("/etc/hosts", "640"), ("/srv/ro/hosts", "600")] {
        let state = format!("file.managed name: {name}, contents: '#{mode}', mode: {mode}");
        root.assert_converges(&state, json!({"mode": format!("0{mode}")}), mode);
        assert_eq!(root.observed(), format!("{mode}\n#{mode}"));
    }
    root.assert_all_fail(&[("file.managed name: /srv/ro/new, contents: a", "Read-only")]);
}

#[test]
fn a_directory_that_is_swapped_for_a_symlink_does_not_redirect_a_mount() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.sh("mkdir -p /srv/user/dir/point /srv/other/point /srv/data; chown -R nobody /srv/user");
    // The swap comes after Brine's checks, and is undone before it looks at the result.
    for program in ["mount", "umount"] {
        let script = format!(
            r#"cd /srv/user; mv dir moved; ln -s /srv/other dir; trap 'rm dir; mv moved dir' EXIT
            /bin/{program} "$@""#
        );
        install_script(&host, &format!("/usr/local/bin/{program}"), &script);
    }
    let observe = "findmnt -rno TARGET,OPTIONS | grep ^/srv || true";
    let root = Privileged { host, privilege: Privilege::Mounts, observe };
    root.host.privileged_sh(Privilege::Mounts, "/bin/mount -t tmpfs none /srv/other/point");
    let (before, point) = (root.observed(), "name: /srv/user/dir/point, persist: false");
    for what in [
        "device: none, fstype: tmpfs, opts: ro",
        "device: /srv/data, fstype: none, opts: [bind, ro]",
    ] {
        let state = format!("mount.mounted {point}, {what}");
        root.assert_converges(&state, json!({"mount": true}), "/srv/user/dir/point ro");
        root.assert_converges(&format!("mount.unmounted {point}"), json!({"umount": true}), "");
        assert_eq!(root.observed(), before);
    }
}
