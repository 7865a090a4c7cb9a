//! `user.*`, `group.*` and `cron.*`, with the real tools.

use brine_harness::{Sandbox, require};
use serde_json::{Value, json};

use super::Host;

const HASH: &str = "$6$salt$secrethash";
const REDACTED: &str = "XXX-REDACTED-XXX";

#[test]
fn users_and_groups_are_added_changed_and_removed() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    let applied = json!({"Final": "All changes applied successfully"});
    let new =
        format!("uid: 4000, groups: [crew], fullname: Ann A, password: '{HASH}', maxdays: 90");
    let locked = format!("password: '{HASH}', password_lock: true");
    // Each proof is a substring of the account's lines in passwd, shadow and group.
    for (state, changes, proof) in [
        ("group.present name: crew, gid: 4100".into(), json!({"gid": 4100}), "^crew:x:4100:$"),
        (
            ann(&new),
            json!({"uid": 4000, "groups": ["ann", "crew"], "password": REDACTED}),
            "hash:.*:90:",
        ),
        (
            ann("shell: /bin/bash, workphone: 12"),
            json!({"workphone": "12"}),
            "Ann A,,12:/home/ann:/bin/bash",
        ),
        (
            ann("groups: [users], remove_groups: false"),
            json!({"groups": ["ann", "crew", "users"]}),
            "4100:ann",
        ),
        (
            ann("groups: [], optional_groups: [users, no]"),
            json!({"groups": ["ann", "users"]}),
            "4100:$",
        ),
        (ann("home: /srv/ann, persist_home: true"), json!({"home": "/srv/ann"}), "^.profile"),
        (ann("home: /srv/new"), json!({"home": "/srv/new"}), ":/srv/new:"),
        (ann(&locked), json!({"passwd": REDACTED}), "^ann:!.6.salt"),
        (
            ann("password_lock: false, expire: 30000"),
            json!({"expire": 30000}),
            "^ann:.6.salt.*:30000:",
        ),
        (
            ann("password: clear, hash_password: true"),
            json!({"passwd": REDACTED}),
            "^ann:.6.salt.[^:]{86}:",
        ),
        (ann("empty_password: true"), json!({"passwd": REDACTED}), "^ann::"),
        (ann("gid: crew, allow_gid_change: true"), json!({"gid": 4100}), "^ann:x:4000:4100:"),
        (
            "group.present name: crew, addusers: [root, bin]".into(),
            applied.clone(),
            "4100:root,bin$",
        ),
        ("group.present name: crew, delusers: [root]".into(), applied.clone(), "4100:bin$"),
        ("group.present name: crew, gid: 4101, members: []".into(), applied, "4101:$"),
    ] {
        let proof =
            format!("(cat /etc/passwd /etc/shadow /etc/group; ls -A ~ann) | grep -E '{proof}'");
        let done = host.assert_converges(&state, changes, &proof);
        assert!(!done.to_string().contains("$6$"), "{done:#}");
    }
    host.assert_unchanged(&ann("password: other, enforce_password: false"));
    host.assert_all_fail(&[
        (&ann("uid: 4001"), "allow_uid_change"),
        (&ann("groups: [nothing]"), "not present: nothing"),
        (&ann(r#"fullname: "A\nevil::0:0::/:/bin/sh""#), "`fullname`"),
        (&ann(r#"password: "x\nroot:x""#), "`password`"),
        (&ann("local: true"), "`local`"),
        ("user.absent name: --help", "not the name of a user"),
        ("group.present name: crew, members: ['root,bin']", "not the name of a user"),
    ]);
    let gone = "! id ann && [ ! -e /srv/new ]";
    host.assert_converges("user.absent name: ann, purge: true", json!({"ann": "removed"}), gone);
    host.assert_converges("group.absent name: crew", json!({"crew": ""}), "! getent group crew");

    host.assert_answers(&[
        ("group.add crew 4200", json!(true)),
        ("user.add bob 4001 crew createhome=False", json!(true)),
        ("group.adduser users bob", json!(true)),
        ("user.info bob", json!({"uid": 4001, "gid": 4200, "groups": ["crew", "users"]})),
        ("user.chgroups bob crew", json!(true)),
        ("group.info crew", json!({"gid": 4200, "members": ["bob"]})),
    ]);
    let refused = host.call(&["group.delete", "crew"]).fails(1, "primary group");
    assert_eq!(refused.json()["local"], false);
    host.assert_answers(&[
        ("user.delete bob", json!(true)),
        ("user.info bob", json!({})),
        ("group.delete crew", json!(true)),
    ]);
    assert!(host.answer(&["user.list_users"]).as_array().unwrap().contains(&json!("root")));
}

/// Without its settings, glibc's own `hesiod` is unavailable in the way that `sss` is without sssd.
#[test]
fn a_missing_name_is_missing_although_the_last_name_service_is_down() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.write("/etc/nsswitch.conf", "passwd: files hesiod\ngroup: files hesiod\nshadow: files\n");
    host.sh("rm -f /etc/hesiod.conf; useradd --no-user-group --gid users stray
        sed -i '/^stray:/s/:100:/:4999:/' /etc/passwd");
    host.assert_answers(&[
        ("user.info ann", json!({})),
        ("group.info crew", json!({})),
        ("user.info stray", json!({"gid": 4999, "groups": []})),
    ]);
    host.assert_all_fail(&[
        (&ann("groups: [crew]"), "not present: crew"),
        ("cron.present name: job, user: ann", "no user ann"),
        ("file.managed name: /srv/file, contents: text, group: crew", "no group crew"),
    ]);
    host.assert_fails("cmd.run name: id, runas: ann", "no user");
    let owned =
        host.apply("file.managed name: /srv/file, contents: text, user: ann, group: crew", true);
    assert_eq!(owned["result"], Value::Null, "{owned:#}");
    host.assert_converges("group.present name: crew", json!({"name": "crew"}), "getent group crew");
    let new = ann("groups: [crew], optional_groups: [nothing]");
    host.assert_converges(&new, json!({"groups": ["ann", "crew"]}), "id ann");
    let removed = json!({"ann": "removed", "ann group": "removed"});
    host.assert_converges("user.absent name: ann", removed, "! id ann");
    host.assert_converges("group.absent name: crew", json!({"crew": ""}), "! getent group crew");
}

/// A script that succeeds if exactly these groups list `ann`.
fn member_of(groups: &str) -> String {
    format!(r#"[ "$(grep -E '[:,]ann(,|$)' /etc/group | cut -d: -f1 | xargs)" = "{groups}" ]"#)
}

#[test]
fn groups_that_share_a_gid_are_distinguished() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.sh("groupadd -g 4100 g1; groupadd -og 4100 g2; groupadd g3");
    for (arguments, groups) in [
        ("groups: [g2]", "g2"),
        ("groups: [g3], remove_groups: false", "g2 g3"),
        ("groups: [g1]", "g1"),
        ("groups: [g1, g2]", "g1 g2"),
        ("groups: [g2]", "g2"),
    ] {
        let all = Vec::from_iter(["ann"].into_iter().chain(groups.split(' ')));
        host.assert_converges(&ann(arguments), json!({"groups": all}), &member_of(groups));
    }
    host.assert_answers(&[("user.chgroups ann g3 append=True", json!(true))]);
    host.sh(&member_of("g2 g3"));
    let primary = ann("gid: g2, allow_gid_change: true, groups: [g2]");
    host.assert_converges(&primary, json!({"gid": 4100}), &member_of("g2"));
}

#[test]
fn a_group_with_the_primary_groups_gid_is_a_separate_group() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.sh("groupadd -g 4100 g1; groupadd -og 4100 g2; useradd -m -g g1 ann");
    for (arguments, listing, all) in [
        ("gid: g1, groups: [g2]", "g2", json!(["g1", "g2"])),
        ("gid: g1, groups: []", "", json!(["g1"])),
        ("gid: g2, groups: [g1]", "g1", json!(["g1"])),
        ("gid: g2, groups: []", "", json!(["g1"])),
        ("groups: [g2]", "g2", json!(["g1", "g2"])),
    ] {
        let proof = format!(r#"[ "$(grep ':ann$' /etc/group | cut -d: -f1)" = "{listing}" ]"#);
        host.assert_converges(&ann(arguments), json!({"groups": all}), &proof);
    }
}

#[test]
fn a_new_primary_group_and_the_other_groups_are_set_in_one_run() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.sh("groupadd -g 4101 g1; groupadd -g 4102 g2; groupadd g3; useradd -m -g g1 ann");
    for (arguments, gid, groups) in [
        ("gid: g2, groups: [g1]", 4102, "g1"),
        ("gid: g1, groups: [g1, g2, g3]", 4101, "g1 g2 g3"),
        ("gid: 4102, groups: [g3]", 4102, "g3"),
        ("gid: g1, optional_groups: [g2], remove_groups: false", 4101, "g2 g3"),
        ("gid: g2", 4102, "g2 g3"),
    ] {
        let state = ann(&format!("allow_gid_change: true, {arguments}"));
        host.assert_converges(&state, json!({"gid": gid}), &member_of(groups));
    }
}

fn ann(arguments: &str) -> String {
    format!("user.present name: ann, {arguments}")
}

/// A crontab as Salt writes it, plus a blank line and a tab.
const CRONTAB: &str = "\
MAILTO=ops
1 1 * * * by-hand
# Lines below here are managed by Salt, do not edit
PATH=/bin

# Every night
# and quietly SALT_CRON_IDENTIFIER:backup
7 3 * * * backup --all
# SALT_CRON_IDENTIFIER:tidy  up
*/5 * * * * tidy  up
0 0 * * *\told
# SALT_CRON_IDENTIFIER:greet
#DISABLED#@reboot greet
";

fn with_crontab() -> Option<Host> {
    let host = Host::on(Sandbox::new())?;
    require!(!host.sh("command -v crontab || true").is_empty(), "cron");
    host.write("/tmp/crontab", CRONTAB);
    host.sh("crontab /tmp/crontab");
    Some(host)
}

#[test]
fn a_crontab_that_salt_managed_is_taken_over_and_only_the_named_job_changes() {
    let Some(host) = with_crontab() else { return };
    host.assert_unchanged(
        "cron.present name: backup --all, identifier: backup, minute: random, hour: 3",
    );
    host.assert_unchanged("cron.present name: tidy  up, minute: '*/5'");
    host.assert_unchanged("cron.present name: greet, special: '@reboot', commented: true");
    host.assert_unchanged("cron.absent name: by-hand");
    let mut expected = CRONTAB.to_owned();
    for (state, name, old, new) in [
        (
            "present identifier: backup, minute: 7, hour: 4",
            "backup",
            "3 * * * backup --all",
            "4 * * * backup",
        ),
        (
            "present minute: 0, hour: 0",
            "old",
            "0 0 * * *\told",
            "# SALT_CRON_IDENTIFIER:old\n0 0 * * * old",
        ),
        ("present special: '@daily'", "greet", "#DISABLED#@reboot", "@daily"),
        (
            "absent user: root",
            "tidy  up",
            "# SALT_CRON_IDENTIFIER:tidy  up\n*/5 * * * * tidy  up\n",
            "",
        ),
        (
            r#"present dayweek: Mon, comment: "a\n* * * * * b""#,
            "new",
            "@daily greet\n",
            "@daily greet\n# a\n# * * * * * b SALT_CRON_IDENTIFIER:new\n* * * * mon new\n",
        ),
    ] {
        expected = expected.replace(old, new);
        host.write("/tmp/crontab", &expected);
        let state = format!("cron.{state}, name: {name}");
        host.assert_converges(&state, json!({"root": name}), "crontab -l | diff - /tmp/crontab");
    }
    let random = "cron.present name: job, user: nobody, minute: random, hour: '2:4'";
    let proof = r"crontab -u nobody -l | grep -E '^[0-9]+ [234] \* \* \* job$'";
    host.assert_converges(random, json!({"nobody": "job"}), proof);

    host.assert_all_fail(&[
        (r#"cron.present name: "a\n* * * * * b""#, "one line"),
        (r#"cron.present name: a, identifier: "a\n* * * * * b""#, "`identifier`"),
        ("cron.present name: a, minute: '* * * * * b'", "`minute`"),
        ("cron.present name: a, user: -r", "`user`"),
        ("cron.present name: a, user: ghost", "no user ghost"),
    ]);
    host.assert_fails("cron.present name: a, hour: 25", "bad hour");
    host.sh("crontab -l | diff - /tmp/crontab");
    assert_eq!(host.apply("cron.present name: a, user: ghost", true)["result"], Value::Null);
}

#[test]
fn cron_functions_read_and_change_a_crontab() {
    let Some(host) = with_crontab() else { return };
    let tab = host.answer(&["cron.list_tab", "root"]);
    let backup = json!({
        "minute": "7", "hour": "3", "daymonth": "*", "month": "*", "dayweek": "*",
        "identifier": "backup", "cmd": "backup --all", "comment": "Every night\nand quietly",
        "commented": false,
    });
    assert_eq!((&tab["crons"][0], &tab["special"][0]["commented"]), (&backup, &json!(true)));
    host.assert_answers(&[
        ("cron.list_tab root", json!({"pre": ["MAILTO=ops", "1 1 * * * by-hand"]})),
        ("cron.list_tab root", json!({"env": [{"name": "PATH", "value": "/bin"}]})),
        ("cron.set_job root 1 2 * * * job", json!("new")),
        ("cron.set_job root 1 2 * * * job", json!("present")),
        ("cron.set_special root @daily job", json!("updated")),
        ("cron.rm_job root job", json!("removed")),
        ("cron.rm_job root job", json!("absent")),
        ("cron.raw_cron root", json!(CRONTAB)),
    ]);
}
