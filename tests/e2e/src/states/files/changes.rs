//! A table of states, each of which changes a file once.

use serde_json::{Value, json};

use super::{Host, SNAPSHOT};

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
    (r#"append: [text: "a\U0010FF0Ab"]"#, r"printf '\377\n' >f", r"is '\377\na\364\217\274\212b\n'"),
    ("append: [text: b]", r"printf 'a\r\n' >f", r"is 'a\r\nb\r\n'"),
    ("symlink: [target: g, force: True]", "mkdir -p f/d", "test $(ls -A) = f -a -L f"),
    ("managed: [source: '@/g', template: jinja, follow_symlinks: False]", "echo '{{ 1 }}' >g; ln -s g f", r"is '1\n'; grep -q { g"),
    ("uncomment: [regex: a, char: ;]", r"printf ';a\n;b\n' >f", r"is 'a\n;b\n'"),
    ("managed: [source: 'salt://|t.j2', template: jinja, v: 3]", "", r"is 'v=3\n'"),
    ("managed: [source: salt://t.j2, template: jinja, v: 3, defaults: {v: 4}]", "", r"is 'v=4\n'"),
    ("managed: [contents: é€, encoding: latin-1, encoding_errors: xmlcharrefreplace]", "", r"is '\351&#8364;\n'"),
    ("managed: [contents: €, encoding: cp1252]", "", r"is '\200\n'"),
    ("managed: [contents: a, encoding: UTF-16]", "", r"is '\377\376a\0\n\0'"),
    ("managed: [contents: !!binary /wA=]", "", r"is '\377\0'"),
    ("replace: [pattern: é, repl: b, encoding: utf-16]", r"printf '\376\377\0\351\0\r\0\n' >f", r"is '\376\377\0b\0\r\0\n'"),
    ("serialize: [dataset: {s: {B: 2}}, serializer: configparser, merge_if_exists: True]", r"printf '[s]\na: x\n  y\nb=1\n' >f", r"is '[s]\na = x\n\ty\nb = 2\n\n\n'"),
    ("serialize: [dataset: {t: {u: {a: [1, x]}}, r: [{n: 1.0, d: {e: true}}], 'k k': v}, serializer: toml]", "", r#"is '"k k" = "v"\n[[r]]\nn = 1.0\n\n[r.d]\ne = true\n\n[t.u]\na = [ 1, "x",]\n\n'"#),
    ("serialize: [dataset: {1: [a, -1]}, serializer: msgpack]", "", r"is '\201\1\222\241a\377'"),
    ("serialize: [dataset: [a], serializer_opts: [default_flow_style: True, explicit_start: True]]", "", r"echo '--- [a]' | cmp - f"),
    ("rename: [source: '@/g']", "printf a >g", "is a; test ! -e g"),
    ("rename: [source: '@/g', force: True]", "mkdir -p f/old g/new", "test -d f/new -a ! -e f/old -a ! -e g"),
    ("rename: [source: '@/g', force: True]", "printf a >g; ln g f", "is a; test ! -e g"),
    ("hardlink: [target: '@/g', force: True]", "touch f g", "test f -ef g"),
    ("mknod: [ntype: p, mode: 660]", "", "test -p f; has 660 f"),
    (r#"decode: [encoded_data: "/w\nA="]"#, "touch f", r"is '\377\0'"),
    ("patch: [source: '@/p']", r"echo a >f; echo b | diff -u f - >p || true", r"is 'b\n'"),
    ("patch: [source: '@/p', strip: 1]", r"mkdir f g; echo a >f/x; echo b >g/x; echo c >g/y; diff -Nur f g >p || true", "diff -r f g"),
    ("tidied: [age: 2, time_comparison: mtime]", "mkdir -p f/d; touch f/new; touch -d 2020-01-01 f/d/old f/d", r#"test "$(find f | sort | xargs)" = 'f f/d f/new'"#),
    ("tidied: [age: 2, size: 0]", "mkdir f; touch f/new; touch -d 2020-01-01 f/old; touch -d '9 days' f/next", r#"test "$(ls f | xargs)" = 'new next'"#),
    ("tidied: [size: 1kB, matches: [b]]", "mkdir f; truncate -s 1000 f/b f/ab; truncate -s 999 f/b2", "test ! -e f/b -a -e f/ab -a -e f/b2"),
    ("tidied: [exclude: [keep]]", "mkdir -p f/keep/d; touch f/a f/keep/a f/keep/d/a", "test ! -e f/a -a -e f/keep/a -a -e f/keep/d/a"),
    ("tidied: [rmdirs: True, exclude: [keep]]", "mkdir -p f/d f/e g; touch f/d/keep f/e/a g/a; ln -s ../g f/l", r#"test "$(find f g | sort | xargs)" = 'f f/d f/d/keep g g/a'"#),
    ("pruned: [ignore_errors: True]", "mkdir -p f/a/b f/c; touch f/c/x", "test ! -e f/a -a -e f/c/x"),
    ("retention_schedule: [strptime_format: 'b%Y%m%d', retain: {most_recent: 1, first_of_month: 2}]", "mkdir f; cd f; touch x b20200105 b20200203 b20200204 b20200301 b20200302 b20200303; cd ..", r#"test "$(ls f | xargs)" = 'b20200203 b20200301 b20200303 x'"#),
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
