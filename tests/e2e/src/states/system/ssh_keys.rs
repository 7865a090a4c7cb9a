//! The `ssh_auth` and `ssh_known_hosts` states, against OpenSSH's own programs.

use brine_harness::{Sandbox, wait_until};
use serde_json::json;

use super::Host;

const KEYS: &str = "/home/ann/.ssh/authorized_keys";

/// A host with the user `ann`, and the blobs of the new keys `/tmp/a`, `/tmp/b` and `/tmp/c`.
fn host_with_keys() -> Option<(Host, [String; 3])> {
    let host = Host::on(Sandbox::new())?;
    host.sh("useradd -m ann; rm -f /etc/ssh/ssh_known_hosts");
    let blobs = [("a", "ed25519"), ("b", "ed25519"), ("c", "ecdsa")].map(|(name, kind)| {
        host.sh(&format!(
            "cd /tmp; ssh-keygen -q -t {kind} -N '' -C {name} -f {name}; cut -d' ' -f2 {name}.pub"
        ))
    });
    Some((host, blobs))
}

#[test]
fn authorized_keys_change_one_line_at_a_time() {
    let Some((host, [a, b, c])) = host_with_keys() else { return };
    host.assert_converges(
        &format!("ssh_auth.present name: {a}, user: ann"),
        json!({&a: "New"}),
        &format!("test \"$(stat -c %U%a /home/ann/.ssh {KEYS} | xargs)\" = 'ann700 ann600'; ssh-keygen -lf {KEYS}"),
    );
    host.sh(&format!("printf '\\n# mine\\nnot a key' >>{KEYS}"));
    let line = format!(r#"command="echo ssh-rsa, \"x\"",no-pty ssh-ed25519 {a} Ann's  laptop"#);
    let state = format!("ssh_auth.present name: {}, user: ann", json!(line));
    host.assert_converges(&state, json!({&a: "Updated"}), &format!("ssh-keygen -lf {KEYS}"));
    assert_eq!(host.sh(&format!("cat {KEYS}")), format!("{line}\n\n# mine\nnot a key"));
    let options = json!([r#"command="echo ssh-rsa, \"x\"""#, "no-pty"]);
    host.assert_answers(&[
        ("ssh.auth_keys ann", json!({&a: {"enc": "ssh-ed25519", "options": options}})),
        (&format!("ssh.set_auth_key ann {b}"), json!("new")),
        (&format!("ssh.rm_auth_key ann {b}"), json!("Key removed")),
    ]);

    host.sh("cat /tmp/b.pub /tmp/c.pub >/tmp/salt/team.pub");
    let from_file = "name: team, user: ann, source: 'salt://team.pub'";
    let count = |number: u32| format!("test $(ssh-keygen -lf {KEYS} | wc -l) = {number}");
    host.assert_converges(
        &format!("ssh_auth.present {from_file}, options: [restrict]"),
        json!({"team": "New"}),
        &count(3),
    );
    host.assert_converges(
        &format!("ssh_auth.absent {from_file}"),
        json!({"team": "Removed"}),
        &count(1),
    );
    host.assert_converges(
        &format!("ssh_auth.manage user: ann, ssh_keys: [{b} bob, {c}]"),
        json!({&a: "Key removed", &b: "New", &c: "New"}),
        &count(2),
    );
    host.assert_converges(
        &format!("ssh_auth.absent name: {c}, user: ann"),
        json!({&c: "Removed"}),
        &count(1),
    );
    assert_eq!(host.sh(&format!("cat {KEYS}")), format!("# mine\nnot a key\nssh-ed25519 {b} bob"));
    host.assert_converges(
        &format!("ssh_auth.present name: {a}, user: ann, config: /etc/ssh/keys/%u"),
        json!({&a: "New"}),
        "test \"$(stat -c %U%a /etc/ssh/keys /etc/ssh/keys/ann | xargs)\" = 'root755 ann600'",
    );

    let present = |rest: &str| format!("ssh_auth.present name: {a}, {rest}");
    host.assert_all_fail(&[
        (&present(&format!(r#"user: ann, comment: "x\nssh-ed25519 {c}""#)), "one line"),
        (
            &present(&format!("user: ann, options: ['no-pty ssh-ed25519 {c}']")),
            "only inside double quotes",
        ),
        (&present(r#"user: ann, options: ['command="x']"#), "closing quote"),
        (&present("user: nobody-at-all"), "there is no user"),
        (&present("user: ann, source: 'salt://none.pub'"), "cannot read keys from salt://none.pub"),
        (&format!("ssh_auth.manage user: ann, ssh_keys: [{a}, 'AAA!']"), "ssh_keys[1]"),
    ]);
}

#[test]
fn a_key_counts_only_if_openssh_can_read_its_line() {
    let Some((host, [a, b, c])) = host_with_keys() else { return };
    let count = |number: u32| format!("test $(ssh-keygen -lf {KEYS} | wc -l) = {number}");
    host.write(KEYS, &format!("\u{feff}ssh-ed25519 {a}\nssh-ed25519 {b}\n"));
    for (blob, rest, number) in [(&a, "", 2), (&c, ", enc: ssh-rsa", 3)] {
        let state = format!("ssh_auth.present name: {blob}, user: ann{rest}");
        host.assert_converges(&state, json!({blob: "New"}), &count(number));
    }
    let absent = format!(r#"ssh_auth.absent name: "{a} a\n{b} b", user: ann"#);
    host.assert_all_fail(&[(&absent, "several lines")]);
    host.write(KEYS, &format!("# mine\rssh-ed25519 {a}\r"));
    host.assert_all_fail(&[(
        &format!("ssh_auth.present name: {a}, user: ann"),
        "carriage returns",
    )]);
}

#[test]
fn a_users_links_do_not_redirect_root() {
    let Some((host, [a, ..])) = host_with_keys() else { return };
    host.write("/etc/private/authorized_keys", "root's\n");
    let states = [
        format!("ssh_auth.present name: {a}, user: ann"),
        format!(
            "ssh_known_hosts.present name: h, key: {a}, user: ann, config: .ssh/authorized_keys"
        ),
    ];
    for link in [
        "ln -s /etc/private .ssh",
        "ln -s /etc/new .ssh",
        "mkdir .ssh; ln -s /etc/private/authorized_keys .ssh/",
        "mkdir .ssh; ln -s /etc/new .ssh/authorized_keys",
    ] {
        host.sh(&format!("cd /home/ann; rm -rf .ssh; setpriv --reuid ann sh -ec '{link}'"));
        host.assert_all_fail(&[(&states[0], "is not followed"), (&states[1], "is not followed")]);
    }
    host.sh("cd /home/ann; rm -rf .ssh; setpriv --reuid ann sh -ec 'mkdir own; ln -s own .ssh'");
    host.assert_converges(&states[0], json!({&a: "New"}), "test -s /home/ann/own/authorized_keys");
}

#[test]
fn known_hosts_get_given_and_scanned_keys() {
    let Some((host, [a, b, c])) = host_with_keys() else { return };
    let file = "/etc/ssh/ssh_known_hosts";
    let others = format!("@revoked git ssh-ed25519 {a}\n* ssh-ed25519 {a}");
    host.write(
        file,
        &format!("{others}\ngit,other ssh-ed25519 {a} note\ngit ecdsa-sha2-nistp256 {c}\n"),
    );
    let done = host.assert_converges(
        &format!("ssh_known_hosts.present name: git, key: {b}, enc: ed25519"),
        json!({"old": host.answer(&["ssh.get_known_host_entries", "", "git"])}),
        &format!("ssh-keygen -F git -f {file} | grep '^|1|' | grep -F {b}; grep -F {c} {file}"),
    );
    assert_eq!(done["changes"]["new"][0]["key"], b);
    host.sh(&format!("cd /tmp; echo git ssh-ed25519 {a} >h; ssh-keygen -Hf h; cat h >>{file}"));
    host.assert_converges("ssh_known_hosts.absent name: git", json!({"new": null}), "true");
    assert_eq!(host.sh(&format!("cat {file}")), format!("{others}\nother ssh-ed25519 {a} note"));

    host.answer(&["ssh.hash_known_hosts"]);
    host.sh(&format!("ssh-keygen -F other -f {file} | grep '^|1|.* note$'; ! grep other {file}"));
    host.sh("cp /tmp/a /tmp/ssh_host_ed25519_key; cp /tmp/a.pub /tmp/ssh_host_ed25519_key.pub");
    let public = host.answer(&["ssh.host_keys", "/tmp", "private=False"]);
    assert_eq!(public, json!({"ed25519.pub": format!("ssh-ed25519 {a} a")}));

    // As an ordinary user, sshd needs none of the capabilities that are missing here.
    host.write(
        "/tmp/sshd_config",
        "HostKey /tmp/a\nHostKey /tmp/c\nListenAddress 127.0.0.1:2222\nPidFile none\n",
    );
    host.sh("chown ann /tmp/a /tmp/c; setpriv --reuid ann --regid ann --clear-groups /usr/sbin/sshd -f /tmp/sshd_config");
    wait_until("sshd to listen", || !host.sh("ss -Hltn sport 2222").is_empty());
    let scan = "ssh_known_hosts.present name: 127.0.0.1, port: 2222, user: ann";
    let digest =
        host.sh(&format!("echo {a} | base64 -d | md5sum | cut -c-32 | sed 's/../&:/g; s/:$//'"));
    host.assert_all_fail(&[
        (&format!("{scan}, fingerprint: '{digest}'"), "has that fingerprint"),
        ("ssh_known_hosts.present name: 127.0.0.1, port: 2223", "got no key"),
        ("ssh_known_hosts.present name: -f/etc/shadow", "is not a host"),
    ]);
    let stored = |number: u32| {
        format!(
            "test $(ssh-keygen -F '[127.0.0.1]:2222' -f ~ann/.ssh/known_hosts | grep -vc '^#') = {number}"
        )
    };
    let pinned = format!("{scan}, fingerprint: '{digest}', fingerprint_hash_type: md5");
    let done = host.assert_converges(&pinned, json!({"old": null}), &stored(1));
    assert_eq!(done["changes"]["new"][0]["fingerprint"], digest);
    assert_eq!(host.apply(scan, false)["changes"]["new"][1]["key"], c);
    host.sh(&stored(2));
    host.assert_unchanged(scan);
}
