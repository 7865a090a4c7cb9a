//! The results and leftover files when a disk fails or a process is killed.

use brine_harness::{Site, StateRun, require};
use serde_json::json;

use super::{APPLY, Host};

#[test]
fn a_change_that_cannot_be_synced_is_reported_and_fires_its_watchers() {
    let host = Host::new("mkdir -p d/link; echo old | tee d/managed d/replace >d/append");
    let strace = host.expand_paths(
        "strace -f -o /dev/null -P @/d -P @/d/append -e inject=fsync,fdatasync:error=EIO",
    );
    let strace = Vec::from_iter(strace.split(' '));
    let can_run = host.shell(&strace, "true").code == 0;
    require!(can_run, "strace");
    let states = [
        "managed: [name: '@/d/managed', contents: new]",
        "replace: [name: '@/d/replace', pattern: old, repl: new]",
        "append: [name: '@/d/append', text: new]",
        "symlink: [name: '@/d/link', target: managed, force: True]",
    ];
    let watchers = (0..4).map(|n| format!("touch: [name: '@/fired{n}', onchanges: [s{n}]]"));
    host.write_states(&Vec::from_iter(states.map(String::from).into_iter().chain(watchers)));
    let outcome = host.shell(&strace, APPLY).ok();
    let applied = StateRun::new(&outcome.json()["local"], outcome);
    for id in ["s0", "s1", "s2", "s3"] {
        let warning = applied.result(id)["warnings"][0].as_str().unwrap_or_default();
        assert!(warning.contains("could not be synced"), "{:#}", applied.result(id));
    }
    assert_eq!(host.sh("echo fired*; cat d/link"), "fired0 fired1 fired2 fired3\nnew\n");
}

#[test]
fn a_state_that_fails_halfway_reports_what_it_changed() {
    let host = Host::new("");
    let state = "managed: [name: '@/d/f', contents: a, makedirs: True, check_cmd: 'false']";
    let result = host.apply(&[state], "").remove(0);
    assert_eq!(result["result"], false);
    assert_eq!(result["changes"], json!({host.expand_paths("@/d"): "created"}));
}

#[test]
fn a_killed_transfer_leaves_no_permanent_files() {
    let host = Host(Site::with_master());
    host.0.fleet.write("states/large", "0123456789\n".repeat(300_000));
    let fetch = r#""$CALL" -c "$CONF" cp.cache_file salt://large"#;
    let cache = host.0.minion.data_dir().join("files");
    let count = format!("find {} -type f | wc -l", cache.display());
    for _ in 0..3 {
        // The kernel kills the process partway through a write that exceeds this limit.
        let killed = host.shell(&[], &format!("ulimit -c 0; ulimit -f 3000; exec {fetch}"));
        assert_eq!((killed.code, host.sh(&count).trim()), (-1, "1"), "{killed:#?}");
    }
    host.0.call(&["cp.list_master"]).ok();
    assert_eq!(host.sh(&count), "0\n");
}

#[test]
fn scripts_and_check_cmd_copies_left_by_a_kill_are_cleaned_up() {
    let host = Host::new("mkdir tmp");
    host.0.fleet.write("states/kill", "#!/bin/sh\nkill -9 $PPID\n");
    host.0.fleet.write("states/fine", "#!/bin/sh\n");
    host.write_states(&["managed: [name: '@/f', check_cmd: sh -c 'kill -9 $PPID', tmp_ext: .x]"]);
    let tmp = host.expand_paths("TMPDIR=@/tmp");
    let script = r#""$CALL" -c "$CONF" --local cmd.script salt://"#;
    for call in [APPLY, &format!("{script}kill")].repeat(2) {
        assert_eq!(host.shell(&[&tmp], &format!("exec {call}")).code, -1);
        assert_eq!(host.sh("ls -A tmp | wc -l"), "1\n");
    }
    host.shell(&[&tmp], &format!("{script}fine")).ok();
    // These simulate writers that were killed while others held the first temporary names.
    host.sh("touch .brine-3~ .brine-17~");
    host.changes("managed: [name: '@/f']");
    assert_eq!(host.sh("ls -A . tmp"), ".:\nf\ntmp\n\ntmp:\n");
}
