//! `pkg.*` and `pkgrepo.*` with the real dnf and zypper.

use std::fs;
use std::path::Path;

use brine_harness::{Sandbox, require, wait_until};
use serde_json::{Value, json};

use super::{Host, change, declare, serve};

const SIGNED: &str = "gpgcheck: 1, gpgkey: 'file:///tmp/key.asc', gpgautoimport: true";

/// A host of a family, with the repository `base` enabled and `extra` disabled.
fn host_of(family: &str) -> Option<Host> {
    for program in ["dnf", "zypper", "rpmbuild", "createrepo_c"] {
        require!(Path::new("/usr/bin").join(program).exists(), "{program}");
    }
    require!(Path::new("/var/cache/brine-tests/dnf-plugins-core").exists(), "dnf's plugins");
    let host = Host::on(Sandbox::new())?;
    host.sh(&format!("set -- {family}\n{}", include_str!("rpm.sh")));
    let base = format!("pkgrepo.managed name: base, baseurl: 'file:///tmp/repo', {SIGNED}");
    host.assert_converges(&base, json!({"repo": "base"}), "true");
    let extra =
        format!("pkgrepo.managed name: extra, baseurl: 'file:///tmp/extra', enabled: 0, {SIGNED}");
    assert_eq!(host.apply(&extra, false)["changes"], json!({"repo": "extra"}));
    Some(host)
}

fn installed(host: &Host) -> String {
    host.sh("rpm -qa --qf '%{NAME}-%{VERSION}\n' | grep -v -e ^gpg -e ^system | sort | xargs")
}

/// Applies a state once, since these programs start slowly.
#[track_caller]
fn assert_changes(host: &Host, state: &str, changes: Value, then: &str) {
    let done = host.apply(state, false);
    assert!(done["result"] == true && done["changes"] == changes, "{state}: {done:#}");
    assert_eq!(installed(host), then, "{state}");
}

fn hold_change(name: &str, old: &str, new: &str) -> Value {
    json!({name: {"name": name, "result": true, "changes": {"old": old, "new": new}}})
}

/// What both families do alike. `locks` is the file of the holds.
fn manage_packages(host: &Host, locks: &str) {
    let first = "pkg.installed name: alpha, version: '1.0'";
    host.assert_converges(first, change("alpha", "", "1.0-1"), "rpm -q alpha-1.0");
    let is_held = format!("grep alpha {locks}");
    host.assert_converges("pkg.held name: alpha", hold_change("alpha", "", "hold"), &is_held);
    host.assert_unchanged("pkg.uptodate ");
    host.assert_all_fail(&[
        ("pkg.latest name: alpha, refresh: false", "`update_holds` is false"),
        ("pkg.removed name: alpha", "is held"),
        ("pkg.installed pkgs: [gamma, 'alpha': '9'], refresh: false", "available: 1.5-1, 1.0-1"),
        ("pkg.installed name: 'perl(Gamma::Ray)', refresh: false", "no repository has"),
        ("pkg.installed name: '+alpha'", "not the name of a package"),
        ("pkg.installed sources: [other: /tmp/key.asc]", "rpm failed"),
    ]);
    host.assert_fails("pkg.installed name: faulty, hold: true, refresh: false", "out of order");
    let newer = "pkg.latest name: alpha, update_holds: true, refresh: false";
    assert_changes(host, newer, change("alpha", "1.0-1", "1.5-1"), "alpha-1.5");
    host.assert_answers(&[
        ("pkg.list_holds", json!(["alpha"])),
        ("pkg.owner /opt/alpha", json!("alpha")),
        ("pkg.info_installed alpha", json!({"alpha": {"version": "1.5", "arch": "noarch"}})),
    ]);
    let released = hold_change("alpha", "hold", "");
    host.assert_converges("pkg.unheld all: true", released, &format!("! {is_held}"));

    let mixed =
        "pkg.installed pkgs: [alpha: '<1.5', beta.noarch: '3.0-1', kernel: '1'], refresh: false";
    let changes = json!({
        "alpha": {"old": "1.5-1", "new": "1.0-1"},
        "beta": {"old": "", "new": "1:3.0-1"},
        "gamma": {"old": "", "new": "1.0-1"},
        "kernel": {"old": "", "new": "1-1"},
    });
    assert_changes(host, mixed, changes, "alpha-1.0 beta-3.0 gamma-1.0 kernel-1");
    host.assert_unchanged("pkg.installed name: 'perl(Gamma::Ray)', resolve_capabilities: true");
    host.assert_answers(&[("pkg.list_upgrades", json!({"alpha": "1.5-1", "kernel": "2-1"}))]);
    let all = "alpha-1.0 beta-3.0 gamma-1.0 kernel-1 kernel-2";
    assert_changes(host, "pkg.uptodate pkgs: [kernel]", change("kernel", "1-1", "1-1,2-1"), all);
    host.assert_unchanged("pkg.installed name: kernel, version: '1'");
    let all = "alpha-1.5 beta-3.0 gamma-1.0 kernel-1 kernel-2";
    assert_changes(host, "pkg.uptodate ", change("alpha", "1.0-1", "1.5-1"), all);
    let again = "pkg.installed name: alpha, reinstall: true, refresh: false";
    assert_changes(host, again, change("alpha", "1.5-1", "1.5-1"), all);
    let old = "pkg.purged pkgs: [kernel: '1', never]";
    assert_changes(
        host,
        old,
        change("kernel", "1-1,2-1", "2-1"),
        "alpha-1.5 beta-3.0 gamma-1.0 kernel-2",
    );
    host.answer(&["pkg.remove", "*a,kernel"]);

    let file = "pkg.installed sources: [loose: 'salt://loose-1.0.noarch.rpm'], skip_verify: true, refresh: false";
    assert_changes(host, file, change("loose", "", "1.0-1"), "loose-1.0");
    host.assert_unchanged(file);
    let capability =
        "pkg.installed name: 'perl(Gamma::Ray)', resolve_capabilities: true, refresh: false";
    assert_changes(host, capability, change("gamma", "", "1.0-1"), "gamma-1.0 loose-1.0");
}

/// Kills a job while it upgrades a held package, and then downloads a package over HTTP.
fn survive_a_kill_and_download(host: Host, locks: &str) {
    host.answer(&["pkg.install", "slow", "version=1"]);
    host.answer(&["pkg.hold", "slow"]);
    host.write(
        "/tmp/salt/case.sls",
        &declare("slow", "pkg.latest update_holds: true, refresh: false"),
    );
    host.sh("/run/programs/brine-call -c /tmp/brine --local state.apply case >/dev/null 2>&1 &
        echo $! > /tmp/pid");
    wait_until("the package's script", || host.path("/tmp/begun").exists());
    host.sh(&format!("! grep slow {locks}; kill -9 $(cat /tmp/pid); touch /tmp/go"));
    wait_until("the hold", || host.answer(&["pkg.list_holds"]) == json!(["slow"]));
    assert_eq!(host.answer(&["pkg.version", "slow"]), "2-1");

    let mut web = serve(&host, "/tmp/extra", "repodata");
    let moved = format!("pkgrepo.managed name: extra, baseurl: 'http://127.0.0.1:8000/', {SIGNED}");
    let tree = declare("repo", &moved) + &declare("alpha", "pkg.downloaded fromrepo: extra");
    assert_eq!(host.apply_tree(&tree, false)["changes"], change("alpha", "", "2.0-1"));
    host.assert_unchanged("pkg.downloaded name: alpha");
    host.assert_answers(&[("pkg.version alpha", json!(""))]);
    drop(host);
    web.wait().unwrap();
}

#[test]
fn dnf_installs_holds_upgrades_and_removes_packages() {
    let Some(host) = host_of("redhat") else { return };
    let locks = "/etc/dnf/plugins/versionlock.list";
    manage_packages(&host, locks);
    if cfg!(target_arch = "x86_64") {
        host.answer(&["pkg.install", "lib,lib.i686"]);
        assert_changes(
            &host,
            "pkg.removed name: lib.x86_64",
            change("lib", "1-1", ""),
            "gamma-1.0 lib-1 loose-1.0",
        );
        host.assert_answers(&[("pkg.version l*", json!({"lib.i686": "1-1", "loose": "1.0-1"}))]);
    }
    survive_a_kill_and_download(host, locks);
}

#[test]
fn zypper_installs_holds_upgrades_and_removes_packages() {
    let Some(host) = host_of("suse") else { return };
    manage_packages(&host, "/etc/zypp/locks");
    survive_a_kill_and_download(host, "/etc/zypp/locks");
}

#[test]
fn dnf_follows_groups_and_the_options_of_repositories() {
    let Some(host) = host_of("redhat") else { return };
    host.assert_answers(&[
        ("pkg.latest_version alpha enablerepo=extra", json!("2.0-1")),
        ("pkg.list_repo_pkgs alpha fromrepo=extra", json!({"alpha": ["2.0-1"]})),
        (
            "pkg.mod_repo extra enabled=True priority=100",
            json!({"/etc/yum.repos.d/extra.repo": {"extra": {"enabled": "1"}}}),
        ),
        ("pkg.latest_version alpha refresh=False", json!("1.5-1")),
        ("pkg.group_info desk", json!({"mandatory": ["Some Tools"], "type": "environment group"})),
        ("pkg.group_list", json!({"available environments": ["Desk"]})),
    ]);
    host.assert_all_fail(&[
        ("pkg.group_installed name: tools, skip: [gamma]", "gamma is mandatory"),
        ("pkg.group_installed name: nothing", "no repository has the group"),
        ("pkg.installed name: mailer, resolve_capabilities: true", "name one of delta, gamma"),
    ]);
    let group = "pkg.group_installed name: Desk, skip: [delta], include: [kernel]";
    host.assert_converges(group, change("alpha", "", "1.5-1"), "true");
    assert_eq!(installed(&host), "alpha-1.5 gamma-1.0 kernel-2");

    // dnf also understands the commands of yum 3, which Debian does not have.
    host.sh("mv /usr/bin/dnf /usr/bin/yum");
    let older = "pkg.installed pkgs: [alpha: '1.0', delta]";
    let done = host.apply(older, false);
    assert_eq!(installed(&host), "alpha-1.0 delta-1.0 gamma-1.0 kernel-2", "{done:#}");
    host.assert_fails("pkg.held name: alpha", "holds need yum-plugin-versionlock");

    let versions =
        ["1.0~rc1", "1.0", "1.00", "1.0^git", "1.0a", "1.0_1", "1.0.1", "1.10", "1:0.1", "1:0.1+"];
    for [one, other] in versions.array_windows() {
        let expected =
            host.sh(&format!(r#"rpm --eval '%{{lua:print(rpm.vercmp("{other}", "{one}"))}}'"#));
        assert_eq!(
            host.answer(&["pkg.version_cmp", other, one]).to_string(),
            expected,
            "{other} {one}"
        );
    }
}

#[test]
fn zypper_follows_patterns_priorities_and_keys() {
    let Some(host) = host_of("suse") else { return };
    let extra = "pkgrepo.managed name: extra, priority: 100, refresh: 1, humanname: More";
    let changes =
        json!({"enabled": {"old": false, "new": true}, "name": {"old": "extra", "new": "More"}});
    host.assert_converges(extra, changes, "zypper repos extra | grep 'Autorefresh *: On'");
    host.assert_answers(&[
        ("pkg.refresh_db", json!({"More": true, "base": false})),
        ("pkg.latest_version alpha refresh=False", json!("1.5-1")),
        ("pkg.latest_version alpha refresh=False fromrepo=extra", json!("2.0-1")),
    ]);
    host.assert_converges(
        "pkg.installed name: 'pattern:server'",
        change("delta", "", "1.0-1"),
        "true",
    );
    assert_changes(&host, "pkg.removed name: 'pattern:server'", change("delta", "1.0-1", ""), "");
    let mailer = "pkg.installed name: mailer, resolve_capabilities: true, refresh: false";
    host.assert_converges(mailer, change("delta", "", "1.0-1"), "rpm -q --whatprovides mailer");

    // The second job has to wait for zypper's lock.
    let call = "/run/programs/brine-call -c /tmp/brine --local pkg.install";
    host.sh(&format!("{call} slow >/dev/null 2>&1 &"));
    wait_until("the package's script", || host.path("/tmp/begun").exists());
    host.sh(&format!("{call} gamma >/dev/null 2>&1 &"));
    let log = || fs::read_to_string(host.path("/var/log/zypper.log")).unwrap_or_default();
    wait_until("zypper to be refused", || log().contains("System management is locked"));
    host.sh("touch /tmp/go");
    wait_until("both packages", || host.answer(&["pkg.version", "gamma"]) == "1.0-1");
    wait_until("zypper to end", || host.sh("cat /run/zypp.pid || true").is_empty());
    assert_eq!(installed(&host), "delta-1.0 gamma-1.0 slow-2");

    let gone = "pkgrepo.managed name: gone, baseurl: 'file:///tmp/gone', gpgautoimport: true";
    host.assert_fails(gone, "the changes were undone");
    assert_eq!(host.sh("ls /etc/zypp/repos.d | xargs"), "base.repo extra.repo");
    host.assert_all_fail(&[
        (
            "pkg.installed sources: [loose: 'salt://loose-1.0.noarch.rpm'], refresh: false",
            "zypper failed",
        ),
        ("pkg.held name: delta, version: '2'", "not installed at that `version`"),
        ("pkg.group_installed name: tools", "only dnf and yum"),
    ]);
}

#[test]
fn a_repo_file_keeps_what_the_state_does_not_manage() {
    require!(Path::new("/usr/bin/dnf").exists(), "dnf");
    let Some(host) = Host::on(Sandbox::new()) else { return };
    let path = "/etc/yum.repos.d/vendor.repo";
    host.sh("rm -rf /etc/debian_version /etc/yum.repos.d; touch /etc/system-release; mkdir /etc/yum.repos.d");
    let stock =
        b"# Z\xfcrich\r\n[one]\r\nname = First\r\nmirrorlist=file:///a\r\n  file:///b?c=d\r\n\
        gpgcheck = True\r\n\r\n# The second.\r\n[two]\r\nbaseurl=file:///two";
    fs::write(host.path(path), stock).unwrap();
    host.sh(&format!("chmod 640 {path}"));
    host.assert_unchanged(
        "pkgrepo.managed name: one, gpgcheck: 1, mirrorlist: ['file:///a', 'file:///b?c=d']",
    );
    let state = "pkgrepo.managed name: one, baseurl: 'http://u:secret@127.0.0.1/c', password: secret, disabled: true, \
        comments: ['# Ours'], key_url: x";
    let changes =
        json!({"baseurl": {"old": null, "new": "http://127.0.0.1/c"}, "enabled": {"new": "0"}});
    let done = host.assert_converges(state, changes, &format!("[ $(stat -c %a {path}) = 640 ]"));
    assert!(
        !done["changes"].to_string().contains("secret")
            && done["warnings"][0].to_string().contains("key_url")
    );
    let content = || fs::read(host.path(path)).unwrap().escape_ascii().to_string();
    let rest = r"# The second.\r\n[two]\r\nbaseurl=file:///two";
    let one = r"[one]\r\nname = First\r\ngpgcheck = True\r\nenabled=0\r\nbaseurl=http://u:secret@127.0.0.1/c\r\npassword=secret\r\n# Ours\r\n\r\n";
    assert_eq!(content(), format!(r"# Z\xfcrich\r\n{one}{rest}"));
    host.assert_converges("pkgrepo.absent name: one", json!({"repo": "one"}), "true");
    assert_eq!(content(), format!(r"# Z\xfcrich\r\n{rest}"));

    for (id, arguments, mode) in [
        ("a", "baseurl: 'file:///a', password: secret", "600"),
        ("b", "baseurl: 'http://u:secret@127.0.0.1/b'", "600"),
        ("c", "baseurl: 'file:///c'", "644"),
        ("c", "proxy_password: secret", "640"),
    ] {
        host.apply(&format!("pkgrepo.managed name: {id}, {arguments}"), false);
        assert_eq!(host.sh(&format!("stat -c %a /etc/yum.repos.d/{id}.repo")), mode, "{arguments}");
    }

    let lines =
        r#"pkgrepo.managed name: 'a:b', baseurl: 'file:///a', humanname: "A\n[other]\ngpgcheck=0""#;
    host.assert_converges(
        lines,
        json!({"repo": "a:b"}),
        "[ $(wc -l < /etc/yum.repos.d/a:b.repo) = 4 ]",
    );
    host.assert_converges(
        "pkgrepo.absent name: 'a:b'",
        json!({"repo": "a:b"}),
        "[ ! -e /etc/yum.repos.d/a:b.repo ]",
    );
    host.assert_all_fail(&[
        ("pkgrepo.managed name: '../x', baseurl: 'file:///a'", "not an entry"),
        ("pkgrepo.managed name: 'x]', baseurl: 'file:///a'", "not the id of a repository"),
        ("pkgrepo.managed name: main, baseurl: 'file:///a'", "reserve"),
        ("pkgrepo.managed name: x", "needs one of `baseurl`"),
        ("pkgrepo.managed name: x, baseurl: 'file:///a', metalink: 'file:///b'", "only one of"),
        (
            "pkgrepo.managed name: x, baseurl: 'file:///a', 'a=b': c",
            "not the name of a repository's option",
        ),
        ("pkgrepo.managed name: x, copr: a/b", "`copr`"),
    ]);
}
