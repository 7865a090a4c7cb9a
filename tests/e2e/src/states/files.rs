//! The `file` states and functions, on a minion without a master.

mod arguments;
mod blocks;
mod changes;
mod concurrency;
mod directories;
mod downloads;
mod faults;
mod functions;
mod privileges;
mod served;
mod signatures;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc;

use brine_harness::{Outcome, Site, StateRun, program, require};
use nix::unistd::Uid;
use serde_json::{Value, json};

/// A site in whose states and arguments `@/` stands for the work directory.
struct Host(Site);

impl Host {
    fn new(setup: &str) -> Self {
        let host = Self(Site::masterless());
        host.0.set_files(&[("t.j2", "v={{ v }}\n"), ("tree/a", "A\n"), ("tree/s/b", "B\n")]);
        host.sh(setup);
        host
    }

    fn shell(&self, launcher: &[&str], script: &str) -> Outcome {
        let mut command = Command::new("env");
        command.args(launcher).args(["sh", "-ec", &format!("umask 22; {script}")]);
        command.env("CALL", program("brine-call")).env("CONF", self.0.minion.dir());
        Outcome::of(command.current_dir(&self.0.root))
    }

    /// Runs a script in the work directory, and returns its output.
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.shell(&[], script).ok().stdout
    }

    fn expand_paths(&self, text: &str) -> String {
        text.replace("@/", &format!("{}/", self.0.root.display()))
    }

    /// Writes the states to an SLS file. Each is `FUNCTION: [ARGUMENTS]`. A script can apply them
    /// with [`APPLY`].
    fn write_states(&self, states: &[impl AsRef<str>]) {
        let state = |(id, state): (usize, &str)| format!("s{id}:\n  file.{state}\n");
        let sls = String::from_iter(states.iter().map(AsRef::as_ref).enumerate().map(state));
        self.0.fleet.write("states/s.sls", self.expand_paths(&sls));
    }

    fn apply(&self, states: &[impl AsRef<str>], argument: &str) -> Vec<Value> {
        self.write_states(states);
        let outcome = self.shell(&[], &format!("{APPLY} {argument}"));
        let StateRun { results, outcome } = StateRun::new(&outcome.json()["local"], outcome);
        assert_eq!(results.len(), states.len(), "{outcome:#?}");
        results
    }

    #[track_caller]
    fn changes(&self, state: &str) -> Value {
        let mut result = self.apply(&[state], "").remove(0);
        assert_eq!(result["result"], true, "{result:#}");
        result["changes"].take()
    }

    /// Asserts that each state fails with its message and changes nothing.
    #[track_caller]
    fn assert_all_fail(&self, table: &[(&str, &str)]) {
        let before = self.sh(SNAPSHOT);
        let results = self.apply(&Vec::from_iter(table.iter().map(|row| row.0)), "");
        for ((state, message), result) in table.iter().zip(results) {
            let said = result["comment"].as_str().unwrap().contains(message);
            assert!(result["result"] == false && said, "{state}: {result:#}");
        }
        assert_eq!(self.sh(SNAPSHOT), before);
    }
}

const APPLY: &str = r#""$CALL" -c "$CONF" --local --out=json state.apply s"#;

/// A script whose output differs after any write, rename, or change of owner or mode.
const SNAPSHOT: &str = r"find . ! -type d -printf '%p %i %C@\n' -o -printf '%p %m %U\n' | sort";

#[test]
fn touch_always_changes_and_exists_and_missing_never_do() {
    let host = Host::new("");
    let touch = "touch: [name: '@/d/f', mtime: 5, makedirs: True]";
    assert_eq!(host.apply(&[touch], "test=True")[0]["result"], Value::Null);
    assert_eq!(host.changes("missing: [name: '@/d']"), json!({}));
    assert!(host.changes(touch)["new"].is_string());
    for state in [touch, "touch: [name: '@/d/f']"] {
        let foreseen = &host.apply(&[state], "test=True")[0];
        assert!(foreseen["result"].is_null() && foreseen["changes"]["touched"].is_string());
    }
    assert!(host.changes(touch)["touched"].is_string());
    assert_eq!(host.sh("stat -c %Y d/f"), "5\n");
    assert_eq!(host.changes("exists: [name: '@/d/f']"), json!({}));
    host.assert_all_fail(&[
        ("exists: [name: '@/g']", "does not exist"),
        ("missing: [name: '@/d']", "exists"),
    ]);
}

#[test]
fn a_line_at_the_end_leaves_the_final_newline_as_it_was() {
    let host = Host::new(r"printf 'a\n' >ended; printf a >open; printf 'a\r\n' >crlf; touch empty");
    let state = |name| format!("line: [name: '@/{name}', content: b, mode: insert, location: end]");
    let names = ["ended", "open", "crlf", "empty"];
    host.apply(&names.map(state), "");
    assert_eq!(names.map(|it| host.0.read(it).unwrap()), ["a\nb\n", "a\nb", "a\r\nb\r\n", "b\n"]);
}

#[test]
fn a_template_is_not_its_own_source() {
    let host = Host::new("echo '{{ 1 }}' >f; ln -s f link; ln -s . here");
    let states = [
        "managed: [name: '@/f', source: '@/f', template: jinja]",
        "managed: [name: '@/link', source: 'file://@/here/f', template: jinja]",
        "managed: [name: '@/f', source: [salt://absent, '@/link'], template: jinja]",
        "managed: [name: '@/../states/t.j2', source: salt://t.j2, template: jinja, context: {v: 1}]",
        "recurse: [name: '@/../states/tree', source: salt://tree, template: jinja, exclude_pat: a]",
        "append: [name: '@/f', source: '@/f']",
        "blockreplace: [name: '@/f', source: '@/f', template: False, append_if_not_found: True]",
    ];
    host.assert_all_fail(&states.map(|state| (state, "the source is the file itself")));
    let report = host.0.call(&["--out=json", "state.check"]).json();
    let places = report["local"]["lacking"].as_object().unwrap().values();
    assert_eq!(places.flat_map(|it| it.as_array().unwrap()).count(), states.len(), "{report:#}");
    assert_eq!(host.changes("managed: [name: '@/f', source: '@/f']"), json!({}));
}

#[test]
fn a_forced_copy_replaces_a_directory_and_a_backup_keeps_a_version() {
    let host = Host::new("mkdir a b; echo new >a/f; touch b/stray");
    host.changes("copy: [name: '@/b', source: '@/a', force: True]");
    host.changes("managed: [name: '@/b/f', contents: newer, backup: minion]");
    let kept = host.0.minion.data_dir().join("file_backup");
    let script = format!("ls -A . b; cat b/f $(find {} -type f)", kept.display());
    assert_eq!(host.sh(&script), ".:\na\nb\n\nb:\nf\nnewer\nnew\n");
}

#[test]
fn a_diff_is_shown_unless_it_is_hidden_binary_or_large() {
    let host = Host::new(r"printf 'a\nb\n' >f; printf 'x\0' >bin; seq 300000 >large");
    for (arguments, diff) in [
        ("contents: [a, c]", "--- \n+++ \n@@ -1,2 +1,2 @@\n a\n-b\n+c\n"),
        ("contents: secret, show_changes: False", "<show_changes=False>"),
        ("contents: other, show_diff: False", "<show_changes=False>"),
        ("source: '@/large'", "Replace large file"),
        ("source: '@/bin'", "Replace text file with binary file"),
    ] {
        assert_eq!(
            host.changes(&format!("managed: [name: '@/f', {arguments}]")),
            json!({"diff": diff})
        );
    }
}

#[test]
fn impossible_states_fail_with_a_reason_and_change_nothing() {
    Host::new(r"echo a >f; printf 'a\0' >bin; mkfifo pipe; ln -s loop loop; mkdir d")
        .assert_all_fail(&[
            ("managed: [name: '@/f', attrs: z]", "`attrs`"),
            ("managed: [name: '@/f', selinux: {setype: etc_t}]", "`selinux`"),
            ("managed: [name: '@/f', contents: b, ignore_ordering: True]", "`ignore_ordering`"),
            ("managed: [name: '@/f', contents: é, encoding: ascii]", "not in ascii"),
            ("managed: [name: '@/f', contents: b, encoding: shift_jis]", "shift_jis"),
            ("managed: [name: '@/f', source: salt://t.j2, template: mako]", "mako"),
            ("managed: [name: '@/f', contents: b, mode: keep]", "`mode: keep`"),
            ("managed: [name: '@/f', source: 's3://a/b']", "s3://"),
            ("managed: [name: '@/f', mode: 899]", "`mode`"),
            ("managed: [name: '@/f', contents: b, user: no-such-user]", "no user no-such-user"),
            ("managed: [name: '@/f', contents: b, check_cmd: grep -c a]", "failed\n0"),
            ("managed: [name: '@/pipe', contents: b]", "not a regular file"),
            ("managed: [name: '@/loop', contents: b]", "too many links"),
            ("recurse: [name: '@/d', source: salt://tree, mode: 644]", "`mode`"),
            ("serialize: [name: '@/f', dataset: {}, serializer: plist]", "plist"),
            ("serialize: [name: '@/f', dataset: {a: [null]}, serializer: toml]", "no null"),
            (
                r#"serialize: [name: '@/f', dataset: {s: {"a\nb": 1}}, serializer: configparser]"#,
                "two lines",
            ),
            ("rename: [name: '@/d/inner', source: '@/d']", "one is inside the other"),
            ("rename: [name: '@/', source: '@/f', force: True]", "one is inside the other"),
            ("hardlink: [name: '@/f', target: '@/bin']", "set `force`"),
            ("mknod: [name: '@/f', ntype: p]", "another type"),
            ("decode: [name: '@/f', encoded_data: '*']", "not Base64"),
            ("pruned: [name: '@/']", "not empty"),
            ("tidied: [name: '@/', size: big]", "`size`"),
            ("retention_schedule: [name: '@/', retain: {}]", "`retain`"),
            ("patch: [name: '@/f', source: salt://t.j2]", "would not apply"),
            ("patch: [name: '@/f', source: salt://t.j2, options: -o x]", "cannot have -o"),
            ("replace: [name: '@/f', pattern: a, repl: b, flags: [LOCALE]]", "LOCALE"),
            ("replace: [name: '@/bin', pattern: a, repl: b]", "binary"),
            ("blockreplace: [name: '@/f', marker_start: a, marker_end: z]", "no end"),
            (r#"keyvalue: [name: '@/f', key: a, value: "1\nb=2"]"#, "two lines"),
            ("copy: [name: '@/d/inner', source: '@/d']", "one is inside the other"),
            ("symlink: [name: '@/d', target: f, atomic: True]", "is a directory"),
            ("symlink: [name: '@/d', target: d/inner, force: True]", "delete the target"),
            ("symlink: [name: '@/f', target: '@/d/../f', force: True]", "delete the target"),
            ("absent: [name: '@/d/..']", "refusing"),
        ]);
}

#[test]
fn a_temp_file_is_private_and_one_left_by_a_kill_is_cleaned_up() {
    let host = Host::new("mkdir d; echo old >d/f; seq 500000 >new");
    let state = "managed: [name: '@/d/f', source: '@/new']";
    host.write_states(&[state]);
    for _ in 0..2 {
        // The kernel kills the process partway through a write that exceeds this limit.
        let killed = host.shell(&[], &format!("ulimit -c 0; ulimit -f 1000; exec {APPLY}"));
        assert_eq!(killed.code, -1, "{killed:#?}");
        assert_eq!(host.sh("cat d/f; ls -A d; stat -c %a d/.b*"), "old\n.brine-0~\nf\n600\n");
    }
    host.changes(state);
    assert_eq!(host.sh("cmp new d/f; ls -A d"), "f\n");
}

#[test]
fn a_full_disk_leaves_the_old_file() {
    let host = Host::new("mkdir d; seq 100000 >new");
    let (unshare, mount) = (["unshare", "-rm"], "mount -t tmpfs -o size=64k tmpfs d");
    require!(host.shell(&unshare, mount).code == 0, "unshare");
    host.write_states(&[
        "managed: [name: '@/d/f', source: '@/new']",
        "append: [name: '@/d/f', source: '@/new', template: False]",
        "replace: [name: '@/d/f', pattern: old, repl: new]",
        "copy: [name: '@/d/f', source: '@/new', force: True]",
    ]);
    let fill = "echo old >d/f; cat new >d/full || true";
    let script = format!("{mount}; {fill}; {APPLY} | grep -c 'No space left'; cat d/f; ls -A d");
    assert_eq!(host.shell(&unshare, &script).ok().stdout, "4\nold\nf\nfull\n");
}

#[test]
fn a_download_is_verified_and_made_only_when_needed() {
    const MD5: &str = "60b725f10c9c85c70d97880dfe8191b3";
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://me:hunter2@{}", server.local_addr().unwrap());
    let (log, asked) = mpsc::channel();
    std::thread::spawn(move || {
        for mut stream in server.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let path = request[0].split(' ').nth(1).unwrap();
            let (status, body) = match path {
                "/app" => (200, "a\n".to_owned()),
                "/sums" => (200, format!("{}  other\n{MD5} *dist/app\n", "0".repeat(32))),
                _ => (404, String::new()),
            };
            log.send(path.to_owned()).unwrap();
            write!(stream, "HTTP/1.0 {status} So\r\n\r\n{body}").unwrap();
        }
    });
    let host = Host::new("");
    let state =
        |arguments: &str| format!("managed: [name: '@/f', {arguments}]").replace("URL", &url);
    host.assert_all_fail(&[
        (&state("source: 'URL/app'"), "`source_hash`"),
        (&state(&format!("source: 'URL/app', source_hash: {}", "f".repeat(64))), "has the digest"),
        (&state("source: 'URL/gone', skip_verify: True"), "cannot fetch http://127.0.0.1"),
    ]);
    assert_eq!(Vec::from_iter(asked.try_iter()), ["/app", "/gone"]);

    host.changes(&state("source: 'URL/app', source_hash: 'URL/sums'"));
    assert_eq!(host.sh("cat f"), "a\n");
    assert_eq!(
        host.changes(&state(&format!("source: 'URL/app', source_hash: md5={MD5}"))),
        json!({})
    );
    assert_eq!(Vec::from_iter(asked.try_iter()), ["/sums", "/app"]);
}

#[test]
fn the_functions_change_and_query_files() {
    let host = Host::new("");
    for (call, answer) in [
        ("mkdir @/d/e mode=750", json!(true)),
        ("makedirs @/m/n", json!(null)),
        ("write @/d/f b", json!("Wrote 1 lines to \"@/d/f\"")),
        ("append @/d/f c args=[d=1]", json!("Wrote 2 lines to \"@/d/f\"")),
        ("prepend @/d/f a", json!("Prepended 1 lines to \"@/d/f\"")),
        ("replace @/d/f ^b x dry_run=True show_changes=False", json!(true)),
        ("replace @/d/f pattern=^c repl=y backup=False show_changes=False", json!(true)),
        ("line @/d/f match=^d mode=delete show_changes=False", json!(true)),
        ("blockreplace @/d/f a y backup=False", json!("--- \n+++ \n@@ -1,3 +1,2 @@\n a\n-b\n y\n")),
        ("set_mode @/d/f 0600", json!("0600")),
        ("copy @/d @/c recurse=True", json!(true)),
        ("rename @/c/f @/c/g", json!(true)),
        ("symlink c/g @/l", json!(true)),
        ("touch @/c/t", json!(true)),
        ("remove @/d", json!(true)),
        ("remove @/d", json!(false)),
        ("read @/l", json!("a\ny\n")),
        ("readdir @/c", json!([".", "..", "e", "g", "t"])),
        ("readlink @/l", json!("c/g")),
        ("get_mode @/l", json!("0600")),
        ("get_uid @/l", json!(Uid::effective().as_raw())),
        ("get_hash @/c/t sha1", json!("da39a3ee5e6b4b0d3255bfef95601890afd80709")),
        ("file_exists @/m", json!(false)),
        ("directory_exists @/m", json!(true)),
        ("is_link @/l", json!(true)),
        ("search @/l ^y$", json!(true)),
        ("contains @/l b", json!(false)),
        ("dirname /a//b", json!("/a")),
        ("basename /a/b", json!("b")),
        ("join a /b c", json!("/b/c")),
        ("normpath /../a/./b/../c/", json!("/a/c")),
    ] {
        let call = host.expand_paths(&format!("--local file.{call}"));
        let found = host.0.minion.answer(&Vec::from_iter(call.split(' ')));
        assert_eq!(found.to_string(), host.expand_paths(&answer.to_string()), "{call}");
    }
    let stats = host.0.minion.answer(&["--local", "file.stats", &host.expand_paths("@/l")]);
    assert_eq!((&stats["type"], &stats["size"]), (&json!("file"), &json!(4)));
}

#[test]
fn content_that_cannot_be_rendered_or_merged_losslessly_is_copied_or_left_alone() {
    let site = Site::masterless();
    site.set_files(&[("d/text", "{{ 1 + 1 }}")]);
    site.fleet.write("states/d/picture", b"\x89PNG\0{{");
    site.fleet.write("work/old.yaml", "mode: 0644\n");
    let sls = "r: {file.recurse: [name: @ROOT@/d, source: salt://d, template: jinja]}
s: {file.serialize: [name: @ROOT@/old.yaml, merge_if_exists: true, dataset: {b: 1}]}
w: {file.managed: [name: @ROOT@/w, source: [salt://d/text, 'http://127.0.0.1:1/w']]}";
    site.apply(sls, &[]).assert_summary("r:changed s:failed w:changed");
    assert_eq!(std::fs::read(site.root.join("d/picture")).unwrap(), b"\x89PNG\0{{");
    assert_eq!(
        [site.read("d/text").unwrap(), site.read("old.yaml").unwrap()],
        ["2", "mode: 0644\n"]
    );
}
