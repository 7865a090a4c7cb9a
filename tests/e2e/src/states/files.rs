//! The `file` states and functions, on a minion without a master.

mod blocks;
mod concurrency;
mod directories;
mod downloads;
mod faults;
mod privileges;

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

/// A state for the file `f`, a setup script, and a script that must pass afterwards. `is TEXT`
/// checks the content of `f`, and `has MODE PATH` checks a mode.
#[rustfmt::skip]
const CHANGES: &[(&str, &str, &str)] = &[
    ("managed: [contents: [a, b], mode: 640]", "", r"is 'a\nb\n'; has 640 f"),
    ("managed: [source: salt://t.j2, template: jinja, context: {v: 1}]", "echo >f; chmod 604 f", r"is 'v=1\n'; has 604 f"),
    ("managed: [mode: 600]", "printf a >f", "is a; has 600 f"),
    ("managed: [contents: a]", "echo >g; ln -s g f", r"is 'a\n'; test -L f"),
    ("managed: [contents: a, follow_symlinks: False]", "echo a >g; ln -s g f", "test ! -L f"),
    ("managed: [source: [salt://no, 'file://@/g'], check_cmd: grep -q a, tmp_ext: .x]", "printf a >g", "is a"),
    ("managed: [source: '@/g', mode: keep]", "printf a >g; chmod 750 g", "has 750 f"),
    ("serialize: [dataset: {b: [é]}, serializer: json, merge_if_exists: True]", r#"echo '{"a": 1}' >f"#, r#"is '{\n  "a": 1,\n  "b": [\n    "é"\n  ]\n}\n'"#),
    ("serialize: [dataset: {b: 1, a: 'no'}]", "", r#"is "a: 'no'\nb: 1\n""#),
    ("directory: [mode: 750]", "", "has 750 f"),
    ("directory: [backupname: g]", "echo >f", "test -d f -a -f g"),
    ("directory: [dir_mode: 750, file_mode: 600, recurse: [mode]]", "mkdir -p f/d; echo >f/d/a", "has 750 f/d; has 600 f/d/a"),
    ("directory: [clean: True, exclude_pat: '*.k']", "mkdir -p f/d f/e; touch f/d/a.k f/d/b f/e/c", r#"test "$(echo f/* f/*/*)" = 'f/d f/d/a.k'"#),
    ("recurse: [source: salt://tree, clean: True, file_mode: 600]", "mkdir -p f/a; touch f/s f/x", "has 600 f/s/b; test -f f/a -a ! -e f/x"),
    ("recurse: [source: salt://tree, maxdepth: 0]", "", "test -f f/a -a ! -e f/s"),
    ("absent: []", "mkdir -p f/d g; touch g/a; ln -s ../../g f/d/l", "test ! -e f -a -f g/a"),
    ("symlink: [target: g]", "ln -s h f", "test $(readlink f) = g"),
    ("symlink: [target: g, force: True]", "touch f", "test $(ls -A) = f -a -L f"),
    ("symlink: [target: g, backupname: h]", "mkdir -p f/d", "test -L f -a -d h/d"),
    ("copy: [source: '@/g']", "mkdir -p g/d; echo >g/d/a; chmod 600 g/d/a; ln -s d g/l", "has 600 f/d/a; test -L f/l"),
    ("append: [text: ['a  b', c]]", "printf 'a b' >f", r"is 'a b\nc\n'"),
    ("append: [source: salt://t.j2, defaults: {v: 2}]", "", r"is 'v=2\n'"),
    ("prepend: [text: b, header: True]", r"printf 'a\nb\n' >f", r"is 'b\na\nb\n'"),
    (r"replace: [pattern: '^(?P<k>a)=.*', repl: '\g<k>=2']", r"printf 'ba=1\na=1\n' >f; chmod 600 f", r"is 'ba=1\na=2\n'; has 600 f.bak"),
    ("replace: [pattern: '^a=.*', repl: a=2]", r"printf '\377\r\na=1\r\n' >f", r"is '\377\r\na=2\r\n'"),
    (r"replace: [pattern: '\r$', repl: '']", r"printf 'a\r\n' >f", r"is 'a\n'"),
    ("line: [mode: ensure, after: a, content: b]", r"printf '  a\r\nc\r\n' >f", r"is '  a\r\n  b\r\nc\r\n'"),
    ("line: [mode: ensure, after: a, before: c, content: b]", r"printf 'a\nx\nc' >f", r"is 'a\nb\nc'"),
    ("line: [mode: delete, match: ^a]", r"printf 'ba\na\n' >f", r"is 'ba\n'"),
    ("blockreplace: [marker_start: S, marker_end: E, content: n]", r"printf 'S\no\nE\n\351' >f", r"is 'S\nn\nE\n\351'"),
    ("blockreplace: [marker_start: S, marker_end: E, content: n, insert_after_match: a]", r"printf 'a\nb\n' >f", r"is 'a\nS\nn\nE\nb\n'"),
    ("keyvalue: [key_values: {a: 1, b: 2}, uncomment: '#', append_if_not_found: True]", r"printf '#a=0\na=3\nc=4' >f", r"is 'a=1\nc=4\nb=2\n'"),
    ("comment: [regex: ^a]", r"printf 'a\nba\n' >f", r"is '#a\nba\n'"),
    ("comment: [regex: a]", r"printf '  a\nba\n' >f", r"is '#  a\nba\n'"),
    ("uncomment: [regex: a]", r"printf '#a\n  #a\n' >f", r"is 'a\n  a\n'"),
    ("uncomment: [regex: ^a]", r"printf '#a\n  #a\n' >f", r"is 'a\n  #a\n'"),
    ("uncomment: [regex: ^a]", r"printf 'b\n\t#a\n' >f", r"is 'b\n\ta\n'"),
    ("append: [text: b]", r"printf 'a\r\n' >f", r"is 'a\r\nb\r\n'"),
    ("symlink: [target: g, force: True]", "mkdir -p f/d", "test $(ls -A) = f -a -L f"),
    ("managed: [source: '@/g', template: jinja, follow_symlinks: False]", "echo '{{ 1 }}' >g; ln -s g f", r"is '1\n'; grep -q { g"),
    ("uncomment: [regex: a, char: ;]", r"printf ';a\n;b\n' >f", r"is 'a\n;b\n'"),
];

#[test]
fn each_state_changes_once_and_in_test_mode_never() {
    let in_directory = |row, script: &str| format!("mkdir -p {row}; cd {row}\n{script}\ncd ..\n");
    let rows = || CHANGES.iter().enumerate();
    let host = Host::new(&String::from_iter(rows().map(|(row, it)| in_directory(row, it.1))));
    let states = Vec::from_iter(rows().map(|(row, (state, ..))| {
        state.replacen('[', "[name: '@/f', ", 1).replace("@/", &format!("@/{row}/"))
    }));
    let expect = |argument, result: Value, has_changes: Option<bool>| {
        for (state, found) in states.iter().zip(host.apply(&states, argument)) {
            let fits = has_changes.is_none_or(|has| has == (found["changes"] != json!({})));
            assert!(found["result"] == result && fits, "{state} {argument}: {found:#}");
        }
        host.sh(SNAPSHOT)
    };

    let before = host.sh(SNAPSHOT);
    assert_eq!(expect("test=True", Value::Null, None), before);
    let after = expect("", json!(true), Some(true));
    let helpers =
        r#"is() { printf "$1" | cmp - f; }; has() { test $(stat -c %a $2) = $1; }; set -x"#;
    let checks = String::from_iter(rows().map(|(row, it)| in_directory(row, it.2)));
    host.sh(&format!("{helpers}\n{checks}"));
    assert!(!after.contains(".brine"), "{after}");
    assert_eq!(expect("", json!(true), Some(false)), after);
    assert_eq!(expect("test=True", json!(true), Some(false)), after);
}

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
            ("managed: [name: '@/f', attrs: i]", "`attrs`"),
            ("managed: [name: '@/f', source: salt://t.j2, template: mako]", "mako"),
            ("managed: [name: '@/f', source: salt://t.j2, mode: keep]", "`mode: keep`"),
            ("managed: [name: '@/f', source: 's3://a/b']", "s3://"),
            ("managed: [name: '@/f', mode: 899]", "`mode`"),
            ("managed: [name: '@/f', contents: b, user: no-such-user]", "no user no-such-user"),
            ("managed: [name: '@/f', contents: b, check_cmd: grep -c a]", "failed\n0"),
            ("managed: [name: '@/pipe', contents: b]", "not a regular file"),
            ("managed: [name: '@/loop', contents: b]", "too many links"),
            ("recurse: [name: '@/d', source: salt://tree, keep_symlinks: True]", "`keep_symlinks`"),
            ("serialize: [name: '@/f', dataset: {}, serializer: toml]", "toml"),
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
