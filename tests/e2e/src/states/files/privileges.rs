//! Owners, attributes and other users' links.

use brine_harness::require;
use nix::unistd::Uid;
use serde_json::json;

use super::{Host, SNAPSHOT};

#[test]
fn a_file_keeps_its_owner_and_its_attributes() {
    require!(Uid::effective().is_root(), "root");
    // An ACL that lets user 7 read.
    let acl = "02000000 01000600ffffffff 0200040007000000 04000000ffffffff 10000400ffffffff 20000000ffffffff";
    let set = format!("os.setxattr('f', 'system.posix_acl_access', bytes.fromhex('{acl}'))");
    let set = format!("import os; {set}; os.setxattr('f', 'user.note', b'kept')");
    let host = Host::new(&format!(r#"echo a >f; chown 5:6 f; python3 -c "{set}"; chmod u+s f"#));
    let list = "import os; print([(it, os.getxattr('f', it)) for it in sorted(os.listxattr('f'))])";
    let look = format!(r#"stat -c '%u %g %a' f; python3 -c "{list}""#);
    let before = host.sh(&look);
    for state in ["managed: [name: '@/f', contents: b]", "append: [name: '@/f', text: c]"] {
        assert_ne!(host.changes(state), json!({}));
        assert_eq!(host.sh(&look), before);
    }
    host.changes("managed: [name: '@/f', contents: d, user: 8]");
    assert_eq!(host.sh("stat -c '%u %g %a' f"), "8 6 640\n");
}

#[test]
fn new_content_does_not_inherit_capabilities() {
    require!(Uid::effective().is_root(), "root");
    let host = Host::new("echo old >f");
    let python = |code: &str| host.sh(&format!(r#"python3 -c "import os; {code}""#));
    // cap_net_raw=ep
    let capability = "bytes.fromhex('01000002 00200000' + '00' * 12)";
    for (state, is_kept) in [
        ("managed: [name: '@/f', contents: old, mode: 750]", true),
        ("managed: [name: '@/f', contents: new]", false),
        ("managed: [name: '@/f', contents: newer, user: 5]", false),
        ("replace: [name: '@/f', pattern: newer, repl: newest]", false),
        ("append: [name: '@/f', text: more]", false),
        ("copy: [name: '@/f', source: '@/f.bak', force: True]", false),
    ] {
        python(&format!("os.setxattr('f', 'security.capability', {capability})"));
        host.changes(state);
        let all = python("print([os.listxattr(it) for it in os.listdir()])");
        assert_eq!(all.contains("security.capability"), is_kept, "{state}");
    }
}

#[test]
fn root_does_not_follow_a_users_symlinks() {
    require!(Uid::effective().is_root(), "root");
    let host = Host::new(
        "mkdir -p etc home/own; echo secret >etc/f; cd home; ln -s ../etc s; ln -s ../etc/f a
         ln -s ../etc/new dangling; ln -s own current; chown -hR 5 .",
    );
    let states = [
        "managed: [name: '@/home/a', contents: b, user: 5]",
        "managed: [name: '@/home/dangling', contents: b]",
        "managed: [name: '@/home/s/d/f', contents: b, makedirs: True]",
        "managed: [name: '@/home/copy', source: '@/home/a']",
        "append: [name: '@/home/a', text: b]",
        "absent: [name: '@/home/s/f']",
        "directory: [name: '@/home/s', clean: True]",
        "directory: [name: '@/home', user: 5, recurse: [user], follow_symlinks: True]",
        "recurse: [name: '@/home', source: salt://tree]",
    ];
    host.assert_all_fail(&states.map(|state| (state, "is not followed")));

    let outside = format!("cd etc; {SNAPSHOT}");
    let before = host.sh(&outside);
    host.changes("managed: [name: '@/home/current/f', contents: b]");
    host.changes("directory: [name: '@/home', user: 6, mode: 700, recurse: [user, mode]]");
    assert_eq!(host.sh("stat -c '%u %a' home/own/f"), "6 700\n");
    host.changes("directory: [name: '@/home', clean: True]");
    assert_eq!((host.sh("ls home"), host.sh(&outside)), (String::new(), before));
}
