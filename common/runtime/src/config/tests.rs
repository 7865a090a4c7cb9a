use std::collections::BTreeMap;
use std::time::Duration;

use brine_wire::MinionId;
use brine_wire::value::json;
use nix::unistd::Uid;
use serde::Deserialize;

use super::*;

crate::settings! {
    struct Example {
        /// The name
        /// of this host.
        id: Option<MinionId> = None,
        /// A port.
        ret_port: u16 = 4506,
        /// Masters.
        master: OneOrMany<String> = OneOrMany::default(),
        /// A secret.
        secret: Option<Secret> = None,
        /// A wait.
        wait: Seconds = Seconds::new(5),
        /// Sources.
        sources: BTreeMap<String, Source> = BTreeMap::new(),
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Source {
    command: Vec<String>,
    per_host: bool,
}

fn load(files: &[(&str, impl AsRef<[u8]>)]) -> anyhow::Result<Settings> {
    let dir = tempfile::Builder::new().prefix("[odd]").tempdir().unwrap();
    for (name, bytes) in files {
        let path = dir.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    Settings::load(Some(dir.path()), Role::Minion)
}

fn minion(text: &str) -> Settings {
    load(&[("minion", text)]).unwrap()
}

/// The error message after the file name.
fn error_for(text: &str) -> String {
    let error = load(&[("minion", text)]).and_then(|all| all.section::<Example>()).unwrap_err();
    error.to_string().split_once("/minion, ").unwrap().1.to_owned()
}

#[test]
fn what_is_absent_or_null_takes_its_default() {
    let example: Example = minion("ret_port:\nsources: {vm: {per_host: }}").section().unwrap();
    assert_eq!((example.ret_port, example.wait), (4506, Seconds::new(5)));
    assert!(!example.sources["vm"].per_host);
    let Declared { name, help, .. } = Example::DECLARED[0];
    assert_eq!((name, help), ("id", " The name of this host."));
}

#[test]
fn no_file_is_needed_but_a_named_directory_is() {
    assert!(load(&[("master", "id: other")]).unwrap().values().is_empty());
    let dir = tempfile::tempdir().unwrap();
    let error = Settings::load(Some(&dir.path().join("absent")), Role::Master).unwrap_err();
    assert!(error.to_string().contains("absent"), "{error}");
}

#[test]
fn text_is_taken_as_it_was_written() {
    let text =
        "id: 0123\nmaster: 1.10\nsecret: 12:30\nwait: 0.5\nsources: {on: {command: [yes, 5]}}";
    let example: Example = minion(text).section().unwrap();
    assert!(!format!("{example:?}").contains("12:30"));
    assert_eq!(example.id.unwrap().as_str(), "0123");
    assert_eq!(example.master.0, ["1.10"]);
    assert_eq!(example.secret.unwrap().expose(), "12:30");
    assert_eq!(example.wait.0, Duration::from_millis(500));
    assert_eq!(example.sources["on"].command, ["yes", "5"]);
}

#[test]
fn a_number_may_be_in_quotes_and_a_choice_in_any_case() {
    let example: Example = minion("ret_port: '4507'\nwait: \"2.5\"").section().unwrap();
    assert_eq!((example.ret_port, example.wait.0), (4507, Duration::from_millis(2500)));
    assert!(error_for("ret_port: '4,507'").ends_with("0 to 65535, found text"));
    let settings = minion("log_level: DEBUG");
    let level = settings.files.get(&settings.entries, "log_level").unwrap();
    assert_eq!(level, Some(crate::logging::Level::Debug));
}

#[test]
fn an_error_names_a_tab_or_no_break_space() {
    assert!(error_for("sources:\n\tvm: {}").ends_with("; indent with spaces, not tabs"));
    let error = error_for("id:\u{a0}a\nret_port: 1");
    assert!(error.ends_with("; line 1 has U+00A0, which is not a plain space"), "{error}");
}

#[test]
fn a_wrong_value_names_the_file_the_line_and_the_key() {
    for (text, expected) in [
        ("\nret_port: 70000", "line 2: ret_port: expected a whole number from 0 to 65535"),
        ("secret: [hunter2]", "line 1: secret: expected text, found a list"),
        ("master:\n- a\n- {b: c}", "line 3: master[1]: expected text, found a map"),
        ("sources: {vm: hunter2}", "line 1: sources.vm: expected a map, found text"),
        (
            "sources:\n  vm:\n    comand: [a]",
            "line 3: sources.vm.comand: unknown key; did you mean `command`?",
        ),
        ("id: a\nid: b", "line 2, column 1: the key `id` is repeated"),
        ("id:a", "line 1: expected lines of `name: value`"),
    ] {
        assert_eq!(error_for(text), expected);
    }
    for wait in ["0", "-1", "1.0e+18"] {
        assert!(error_for(&format!("wait: {wait}")).contains("a number of seconds above 0"));
    }
    let nested = minion("sources:\n  vm: {}").invalid("sources.vm.file", "needed").to_string();
    assert!(nested.ends_with("/minion, line 2: sources.vm.file: needed"), "{nested}");
}

#[test]
fn included_files_merge_in_name_order_and_override_the_main_one() {
    let settings = load(&[
        ("minion", "include: more/*\na: 0\nb: 0\nmap: {main: 0}"),
        ("minion.d/2.conf", "a: 2\nmap: {two: 2}\nlist: [y, z]"),
        ("minion.d/1.conf", "a: 1\nb: 1\nmap: {one: 1}\nlist: [x, y]"),
        ("minion.d/.3.conf", "hidden: 3"),
        ("minion.d/4.conf.bak", "a: 4"),
        ("more/last", "include: ../minion\nb: 5"),
    ]);
    let expected = json!({
        "include": "../minion", "a": 2, "b": 5, "map": {"one": 1, "two": 2}, "list": ["x", "y", "z"]
    });
    assert_eq!(settings.unwrap().values(), expected.as_object().unwrap());
}

#[test]
fn an_error_in_a_merged_map_names_its_own_file() {
    let files = [("minion.d/a.conf", "sources: {a: {}}"), ("minion.d/b.conf", "sources: {b: 1}")];
    let error = load(&files).unwrap().section::<Example>().unwrap_err().to_string();
    assert!(error.contains("b.conf, line 1: sources.b:"), "{error}");
}

#[test]
fn utf16_reads_the_same_as_utf8() {
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let file = |text: &str| [("minion", Vec::from_iter(text.encode_utf16().flat_map(unit)))];
        assert_eq!(load(&file("\u{feff}id: é\r\n")).unwrap().values()["id"], "é");
        let unmarked = format!("{:#}", load(&file("id: a")).err().unwrap());
        assert!(unmarked.contains("control characters are not allowed"), "{unmarked}");
    }
}

#[test]
fn an_undeclared_setting_is_warned_of_or_stops_the_start() {
    let settings = minion(
        "ret_prot: 1\nid: a\nworker_threads: 5\nhosts.file: /h\nopen_mode: no\nrenderer: jinja|yaml",
    );
    settings.section::<Example>().unwrap();
    let warnings = undeclared::check(&settings).unwrap();
    assert_eq!(warnings.len(), 1);
    assert!(
        warnings[0].ends_with("1: ret_prot: unknown setting, ignored; did you mean `ret_port`?")
    );
    for text in
        ["open_mode: yes", "user: someone-else", "renderer: py", "cmd_blacklist_glob: ['rm *']"]
    {
        let error = minion(text).check_undeclared().unwrap_err().to_string();
        assert!(error.contains("applied or trusted"), "{error}");
    }
}

#[test]
fn directories_depend_on_the_user_and_stay_under_root_dir() {
    let paths = |text, user| Paths::for_user(&minion(text), Uid::from_raw(user));
    let all = |paths: Paths| [paths.pki, paths.data, paths.sockets];
    let system = ["/etc/brine/pki/minion", "/var/lib/brine/minion", "/run/brine/minion"];
    assert_eq!(all(paths("", 0).unwrap()), system.map(Path::new));
    let rooted = paths("root_dir: /r\npki_dir: /keys\nsock_dir: /r/s", 1000).unwrap();
    assert_eq!(all(rooted), ["/r/keys", "/r/var/lib/brine/minion", "/r/s"].map(Path::new));
    assert!(paths("root_dir: /r\ncachedir: ../out", 0).is_err());

    let personal = paths("pki_dir: keys", 1000).unwrap();
    assert!(personal.pki.is_absolute() && personal.pki.ends_with("keys"));
    assert_eq!(personal.sockets, personal.data.with_file_name("run/minion"));
}
