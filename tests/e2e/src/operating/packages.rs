//! The Debian packages and the RPMs, under a real dpkg, rpm and systemd in a sandbox.

use std::fs;
use std::process::Command;

use super::*;

/// Builds the packages of `version` into a directory in the sandbox.
pub(super) fn build(root: &Sandbox, version: &str, dir: &str) {
    build_as("deb", root, version, dir);
}

fn build_as(format: &str, root: &Sandbox, version: &str, dir: &str) {
    let mut build = Command::new(repo_path("packaging/build"));
    root.write("/tmp/builder/.rpmmacros", "%_binary_payload w0.gzdio\n");
    build.env("HOME", root.path("/tmp/builder")).env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    build.args(["--format", format, "--version", version]);
    Outcome::of(build.arg("--programs").arg(program("")).arg("--out").arg(root.path(dir))).ok();
}

#[track_caller]
fn wait_for_output(root: &Sandbox, script: &str, text: &str) {
    wait_until(&format!("{script} to print {text}"), || {
        root.sh(&format!("{script} || true")).contains(text)
    });
}

#[test]
fn the_packages_install_serve_upgrade_themselves_and_leave_keys_and_data() {
    let Some(root) = Sandbox::booted() else { return };
    build(&root, "1", "/tmp/1");
    build(&root, "2", "/tmp/2");
    require!(Command::new("lintian").arg("--version").output().is_ok(), "lintian");
    // Only the tests build them uncompressed.
    root.sh("lintian --allow-root --fail-on error /tmp/1/*.deb \
        --suppress-tags uses-no-compression-for-control-tarball,uses-no-compression-for-data-tarball");
    root.sh("dpkg -i /tmp/1/brine-minion_*.deb; dpkg -i /tmp/2/brine-minion_*.deb");
    assert_eq!(
        root.sh("systemctl show -P ActiveState -P UnitFileState brine-minion"),
        "inactive\ndisabled"
    );
    root.sh("dpkg --purge brine-minion");
    // Slim images leave documentation out.
    root.sh("rm -f /etc/dpkg/dpkg.cfg.d/*; dpkg -i /tmp/1/*.deb; dpkg --verify brine-master brine-minion");
    let diff = Command::new("diff")
        .arg("-r")
        .arg(repo_path("docs"))
        .arg(root.path("/usr/share/doc/brine-minion/docs"))
        .output();
    Outcome::from(diff.unwrap()).ok();
    root.sh("systemctl is-active brine-master && systemctl is-active brine-minion");
    assert_eq!(
        root.sh("systemd-analyze verify --man=no /lib/systemd/system/brine-*.service 2>&1"),
        ""
    );
    let user = "stat -c %U /proc/$(systemctl show -P MainPID brine-master)";
    assert_eq!(root.sh(user), "brine");
    root.sh("zgrep -q preview /usr/share/man/man1/brine.1.gz; cd /usr/share/bash-completion/completions
        bash -c '. ./brine-call && complete -p brine-call'; ! runuser -u nobody cat /etc/brine/master");

    fs::copy(repo_path("tests/first-steps"), root.path("/tmp/first-steps")).unwrap();
    root.sh("systemctl stop brine-master; runuser -u nobody /tmp/first-steps");

    // The master does not run as root, and root owns the repository.
    root.write("/srv/pillar.git/top.sls", "base: {'*': [a]}");
    root.write("/srv/pillar.git/a.sls", "colour: teal");
    root.sh("cd /srv/pillar.git; git init -qb master; git add .
        git -c user.name=Test -c user.email=test@example.invalid commit -qm Pillar
        echo 'ext_pillar: [git: [master file:///srv/pillar.git]]' >> /etc/brine/master
        systemctl start brine-master");
    wait_for_output(&root, "brine-key -l unaccepted", "web1");
    root.sh("brine-key -y -a web1");
    wait_for_output(&root, "brine web1 pillar.get colour unmask=True", "teal");

    root.write("/etc/brine/minion.d/vm.conf", "resource_sources: {vm: {file: vms.csv}}");
    root.write("/etc/brine/vms.csv", "id,site\nvm1,oslo\nvm2,lima\n");
    root.sh("systemctl reload brine-minion");
    wait_for_output(&root, "brine -G site:oslo test.ping --out=txt", "vm1: True");
    root.sh("brine-call event.send app/x; brine-run state.event app/x follow=False | grep web1");
    root.write("/etc/brine/master.d/wrong.conf", "ret_port: many");
    root.sh("if systemctl reload brine-master; then exit 1; fi; rm /etc/brine/master.d/wrong.conf");

    let as_nobody = |line: &str| {
        Outcome::of(root.command("runuser").args(["-u", "nobody", "--", "sh", "-c", line]))
    };
    as_nobody("brine web1 test.ping").fails(1, "only the user that runs brine-master");
    root.write("/etc/brine/master.d/acl.conf", "publisher_acl: {nobody: [test.ping]}");
    root.sh("systemctl reload brine-master");
    wait_for_output(&root, "runuser -u nobody brine web1 test.ping", "True");
    as_nobody("brine -c /etc/brine web1 cmd.run id").fails(1, "permission denied");
    for path in ["/run/brine/master", "/var/lib/brine/master", "/etc/brine/pki/master"] {
        as_nobody(&format!("LC_ALL=C ls {path}")).fails(2, "Permission denied");
    }

    root.sh("install -m 600 /dev/null /etc/brine/master.d/private.conf");
    Outcome::of(root.command("brine-master").arg("--check-config")).fails(1, "Permission denied");
    root.sh(
        "rm /etc/brine/master.d/private.conf; echo 'user: brine' > /etc/brine/master.d/user.conf",
    );

    let manual = fs::read_to_string(repo_path("docs/admin/operating.md")).unwrap();
    let restore = manual
        .split_once("### Restoring a master\n\n```sh")
        .unwrap()
        .1
        .split_once("```")
        .unwrap()
        .0;
    root.sh("brine-run backup.create /var/backups/brine/monday; brine-run plan.set later units=1 tgt=web1");
    root.sh(restore);
    wait_for_output(&root, "brine-run plan.list --out=json", "{}");
    wait_for_output(&root, "brine web1 test.ping", "True");

    let daemon = "systemctl show -P MainPID brine-minion";
    for change in
        ["systemctl restart brine-minion", "dpkg -i /tmp/2/brine-minion_*.deb >/dev/null 2>&1"]
    {
        let before = root.sh(daemon);
        let answer = root.sh(&format!("brine web1 cmd.run '{change} && echo done' --out=txt"));
        assert_eq!(answer, "web1: done");
        assert_ne!(root.sh(daemon), before);
        wait_for_output(&root, "brine web1 test.ping", "True");
    }
    root.sh("dpkg -i /tmp/2/brine-master_*.deb; grep -q ^ext_pillar /etc/brine/master");
    wait_for_output(
        &root,
        "brine web1 pkg.version brine-master brine-minion --out=txt",
        "'2', 'brine-minion': '2'",
    );
    assert_eq!(root.sh("stat -c '%U:%G %a' /etc/brine/master"), "root:brine 640");

    root.sh("dpkg --purge brine-master brine-minion; ! command -v brine");
    root.sh("! systemctl is-active brine-master brine-minion");
    root.sh("dpkg -i /tmp/2/*.deb; brine-run state.event app/x follow=False | grep web1");
    wait_for_output(&root, "brine web1 test.ping", "True");
}

/// The host's files are Debian's, so rpm's database does not know them. This package provides what a
/// minimal RPM system has, and so any further requirement fails the installation.
const INSTALL_BASE_RPM: &str = r#"mkdir /tmp/base; cd /tmp/base
    printf 'Name: base\nVersion: 1\nRelease: 1\nLicense: MIT\nSummary: Base\n' > base.spec
    { echo 'coreutils /bin/sh /usr/sbin/groupadd /usr/sbin/useradd rtld(GNU_HASH)'
        /usr/lib/rpm/elfdeps --provides /lib/*-linux-gnu/libc.so.6 /lib/*-linux-gnu/libm.so.6 \
            /lib/*-linux-gnu/libgcc_s.so.1 /lib/*-linux-gnu/libstdc++.so.6 /lib/*-linux-gnu/ld-linux*
    } | sed 's/^/Provides: /' >> base.spec
    printf '%%description\nBase\n%%files\n' >> base.spec
    rpmbuild --quiet -bb --define '_topdir /tmp/base' base.spec
    rpm -i RPMS/*/base-*.rpm"#;

#[test]
fn the_rpms_install_serve_upgrade_themselves_and_leave_keys_and_data() {
    require!(Command::new("rpmbuild").arg("--version").output().is_ok(), "rpmbuild");
    let Some(root) = Sandbox::booted() else { return };
    build_as("rpm", &root, "1", "/tmp/1");
    build_as("rpm", &root, "2", "/tmp/2");
    let install = "rpm -U";
    root.sh("rpm -U --test /tmp/1/brine-minion-*.rpm 2>&1 | grep 'libc.so.6.* is needed'");
    root.sh(INSTALL_BASE_RPM);
    root.sh(&format!("{install} /tmp/1/brine-minion-*.rpm"));
    let state = "systemctl show -P ActiveState -P UnitFileState brine-minion";
    assert_eq!(root.sh(state), "inactive\ndisabled");

    root.sh(&format!("rpm -e brine-minion; {install} /tmp/1/*.rpm"));
    root.sh("rpm -V brine-master brine-minion");
    assert_eq!(root.sh(state), "active\nenabled");
    assert_eq!(root.sh("stat -c %U /proc/$(systemctl show -P MainPID brine-master)"), "brine");
    wait_for_output(&root, "brine-key -l unaccepted", "web1");
    root.sh("brine-key -y -a web1; echo 'timeout: 30' >> /etc/brine/master");
    wait_for_output(&root, "brine web1 test.ping", "True");

    let daemon = "systemctl show -P MainPID brine-minion";
    let before = root.sh(daemon);
    let upgrade = format!("{install} /tmp/2/brine-minion-*.rpm >/dev/null 2>&1 && echo done");
    assert_eq!(root.sh(&format!("brine -t 90 web1 cmd.run '{upgrade}' --out=txt")), "web1: done");
    assert_ne!(root.sh(daemon), before);
    root.sh(&format!("{install} /tmp/2/brine-master-*.rpm; grep -q ^timeout /etc/brine/master"));
    assert_eq!(root.sh("stat -c '%U:%G %a' /etc/brine/master"), "root:brine 640");
    wait_for_output(&root, "brine web1 test.ping", "True");

    root.sh("rpm -e brine-master brine-minion; ! systemctl is-active brine-master brine-minion");
    root.sh(&format!("{install} /tmp/2/*.rpm"));
    wait_for_output(&root, "brine web1 test.ping", "True");
}
