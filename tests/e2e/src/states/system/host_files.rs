//! The states that keep the host's names, mail aliases, time zone, locale and alternatives.

use std::fs;

use brine_harness::Sandbox;
use serde_json::json;

use super::Host;

#[test]
fn an_edit_of_hosts_keeps_every_other_byte() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    let saved: &[u8] =
        b"\xef\xbb\xbf# caf\xe9\r\n\r\n10.0.0.1  a   b # one\r\n10.0.0.2 old\r\n10.0.0.1 c";
    fs::write(host.path("/etc/hosts"), saved).unwrap();
    host.sh("chmod 640 /etc/hosts; chgrp adm /etc/hosts");
    let warned = host.apply("host.present name: old, ip: 10.0.0.1", true);
    assert!(warned["warnings"][0].as_str().unwrap().contains("10.0.0.2"), "{warned:#}");
    host.assert_converges(
        "host.present name: old, ip: [10.0.0.1, '::1'], clean: true",
        json!({"added": {"10.0.0.1": ["old"], "::1": ["old"]}, "removed": {"10.0.0.2": ["old"]}}),
        "test $(stat -c %a:%G /etc/hosts) = 640:adm",
    );
    let edited: &[u8] =
        b"\xef\xbb\xbf# caf\xe9\r\n\r\n10.0.0.1  a   b old # one\r\n10.0.0.1 c\r\n::1\t\told\r\n";
    assert_eq!(fs::read(host.path("/etc/hosts")).unwrap(), edited);
    host.assert_converges(
        "host.absent name: b, ip: 10.0.0.1",
        json!({"host": "b"}),
        "grep 'a old # one' /etc/hosts",
    );
    host.assert_converges(
        "host.present name: old, ip: '::1', comment: two, clean: true",
        json!({"comment_added": {"::1": ["two"]}}),
        "grep '^::1.*old.*# two' /etc/hosts",
    );
    host.assert_converges(
        "host.only name: 10.0.0.1, hostnames: [x, y]",
        json!({"10.0.0.1": {"old": "a c", "new": "x y"}}),
        "test $(grep -ac 10.0.0.1 /etc/hosts) = 1",
    );
    host.assert_answers(&[
        ("hosts.add_host 10.0.0.3 z", json!(true)),
        ("hosts.rm_host 10.0.0.1 x", json!(true)),
        ("hosts.get_ip z", json!("10.0.0.3")),
        ("hosts.get_alias 10.0.0.1", json!(["y"])),
        ("hosts.has_pair 10.0.0.1 x", json!(false)),
        ("hosts.list_hosts", json!({"10.0.0.1": {"aliases": ["y"], "comment": "one"}})),
    ]);
    host.assert_all_fail(&[
        ("host.present name: a, ip: 10.0.0.300", "not an IP address"),
        ("host.present name: a b, ip: 10.0.0.1", "not one word"),
        (r#"host.present name: a, ip: 10.0.0.1, comment: "x\n10.6.6.6 bank""#, "one line"),
        (r#"host.present name: a, ip: 10.0.0.1, comment: "x\U0010FF85""#, "cannot be written"),
    ]);
}

#[test]
fn an_alias_is_replaced_with_its_continuation_lines_and_the_database_is_rebuilt() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.write("/etc/aliases", "# mail\nstaff: ann, # all\n  # not bob\n\tcat\nlog: \"|tee #1\"\n");
    host.write("/usr/local/bin/newaliases", "#!/bin/sh\ncp /etc/aliases /tmp/database\n");
    host.sh("chmod +x /usr/local/bin/newaliases");
    host.assert_answers(&[(
        "aliases.list_aliases",
        json!({"staff": "ann, cat", "log": "\"|tee #1\""}),
    )]);
    let proof = "cmp /etc/aliases /tmp/database";
    host.assert_converges(
        "alias.present name: staff, target: [dan, eve]",
        json!({"alias": "staff"}),
        proof,
    );
    host.assert_converges(
        "alias.present name: root, target: a@b.test",
        json!({"alias": "root"}),
        proof,
    );
    host.assert_converges("alias.absent name: log", json!({"alias": "log"}), proof);
    assert_eq!(
        host.sh("cat /etc/aliases"),
        "# mail\nstaff: dan, eve # all\n  # not bob\nroot: a@b.test"
    );
    host.assert_all_fail(&[
        (r#"alias.present name: a, target: "b\nroot: c""#, "one line"),
        ("alias.present name: 'a:b', target: c", "not an alias"),
        ("alias.present name: a, target: 'b #c'", "would start a comment"),
    ]);
    host.write("/etc/aliases", "Root: ann\nroot: bob\n");
    host.assert_converges(
        "alias.present name: root, target: bob",
        json!({"alias": "root"}),
        "test \"$(cat /tmp/database)\" = 'root: bob'",
    );
    host.write("/usr/local/bin/newaliases", "#!/bin/sh\necho no main.cf >&2; exit 1\n");
    let done = host.apply("alias.absent name: root", false);
    assert!(
        done["result"] == true && done["warnings"].to_string().contains("no main.cf"),
        "{done:#}"
    );
}

#[test]
fn the_time_zone_and_the_locale_are_set_in_each_familys_files() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.write("/etc/timezone", "Etc/UTC\n");
    host.write("/etc/adjtime", "0.5 1 0.0\n1\nLOCAL\n");
    host.write("/etc/sysconfig/clock", "# zone\nTIMEZONE=\"UTC\"\nDEFAULT_TIMEZONE=\"UTC\"\n");
    host.assert_converges(
        "timezone.system name: Asia/Kathmandu",
        json!({"timezone": "Asia/Kathmandu", "utc": true}),
        "test $(date +%z) = +0545",
    );
    assert_eq!(
        host.sh("cat /etc/timezone /etc/adjtime /etc/sysconfig/clock"),
        "Asia/Kathmandu\n0.5 1 0.0\n1\nUTC\n# zone\nTIMEZONE=\"Asia/Kathmandu\"\nDEFAULT_TIMEZONE=\"UTC\""
    );
    host.sh("cp --remove-destination /usr/share/zoneinfo/Asia/Kathmandu /etc/localtime");
    host.assert_answers(&[
        ("timezone.get_zone", json!("Asia/Kathmandu")),
        ("timezone.get_hwclock", json!("UTC")),
    ]);

    host.write("/etc/locale.gen", "# de_DE ISO-8859-1\n# de_DE.UTF-8 UTF-8\n");
    host.write("/etc/default/locale", "LC_TIME=C\nLANG=C\n");
    host.sh("rm -f /usr/lib/locale/locale-archive /etc/locale.conf");
    host.assert_converges(
        "locale.present name: de_DE",
        json!({"locale": "de_DE"}),
        "locale -a | grep -x de_DE; test \"$(grep -v '#' /etc/locale.gen)\" = 'de_DE ISO-8859-1'",
    );
    host.assert_converges(
        "locale.system name: de_DE",
        json!({"locale": "de_DE"}),
        ". /etc/default/locale; test $LANG:$LC_TIME = de_DE:C",
    );
    host.assert_all_fail(&[
        ("timezone.system name: Mars/Olympus", "there is no time zone"),
        ("timezone.system name: ../../../etc/shadow", "is not a time zone"),
        ("locale.present name: xx_YY.UTF-8", "is not in /usr/share/i18n/SUPPORTED"),
        ("locale.system name: $(id)", "is not a locale"),
    ]);

    // Red Hat and SUSE have no locale-gen, and use systemd's file.
    host.sh("rm /etc/debian_version /usr/sbin/locale-gen");
    let changes = json!({"locale": "fr_FR.ISO-8859-15"});
    host.assert_converges(
        "locale.present name: fr_FR.ISO-8859-15",
        changes.clone(),
        "locale -a | grep fr_FR.iso885915",
    );
    host.assert_converges(
        "locale.system name: fr_FR.ISO-8859-15",
        changes,
        "grep '^LANG=.fr_FR' /etc/locale.conf",
    );
}

#[test]
fn alternatives_are_installed_selected_and_removed() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.sh("touch /srv/tool /srv/tool2");
    let leads_to = |path: &str| format!("test $(readlink -f /usr/bin/tool) = {path}");
    for (path, priority) in [("/srv/tool2", 20), ("/srv/tool", 10)] {
        host.assert_converges(
            &format!("alternatives.install name: tool, link: /usr/bin/tool, path: {path}, priority: {priority}"),
            json!({"name": "tool", "link": "/usr/bin/tool", "path": path, "priority": priority}),
            &leads_to("/srv/tool2"),
        );
    }
    host.assert_converges(
        "alternatives.set name: tool, path: /srv/tool",
        json!({"path": "/srv/tool"}),
        &leads_to("/srv/tool"),
    );
    host.assert_answers(&[
        ("alternatives.show_current tool", json!("/srv/tool")),
        ("alternatives.show_link tool", json!("/usr/bin/tool")),
        ("alternatives.show_current none", json!(false)),
    ]);
    host.assert_all_fail(&[
        ("alternatives.set name: tool, path: /srv/other", "is not registered"),
        ("alternatives.set name: --all, path: /srv/tool", "no `-` in front"),
    ]);
    assert_eq!(host.apply("alternatives.auto name: tool", false)["result"], true);
    host.sh(&leads_to("/srv/tool2"));
    host.assert_unchanged("alternatives.auto name: tool");
    host.assert_converges(
        "alternatives.remove name: tool, path: /srv/tool2",
        json!({"path": "/srv/tool"}),
        &leads_to("/srv/tool"),
    );
    host.assert_converges(
        "alternatives.remove name: tool, path: /srv/tool",
        json!({"path": null}),
        "test ! -L /usr/bin/tool",
    );
}
