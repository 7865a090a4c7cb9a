//! Pillar from a minion's own files and from a master, and its isolation between minions.

mod gpg;
mod includes;
mod merging;
mod numbers;
mod secrets;
mod settings;
mod targets;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use brine_harness::{Fleet, Master, Minion, Outcome, wait_until, write_tree};
use serde_json::{Value, json};

const CASES: &str = include_str!("../../conformance/pillar/cases.jsonl");
const FIELD_CASES: &str = include_str!("../../conformance/field/cases.jsonl");
const MASK: &str = "**********";
const TOP: (&str, &str) = ("top.sls", "base: {'*': [app]}");

fn master_of(fleet: &Fleet, files: &[(&str, &str)]) -> (Master, PathBuf) {
    let root = fleet.dir().join("pillar");
    write_tree(&root, files.iter().copied());
    (fleet.master("m1", json!({"pillar_roots": {"base": [root]}})), root)
}

fn unmasked(fleet: &Fleet, id: &str, master: &Master) -> Minion {
    fleet.minion(id, &[master], json!({"pillar_mask_output": false}))
}

/// Writes each case's files at `root`, and uses `call` to run `pillar.items` as the case's minion.
fn run_cases(root: &Path, call: impl Fn(&Value, Value) -> Outcome) {
    let cases = CASES.lines().chain(FIELD_CASES.lines());
    let cases = cases.map(|line| serde_json::from_str::<Value>(line).unwrap());
    let cases = Vec::from_iter(cases.filter(|case| case["argv"].is_null()));
    assert_eq!(cases.len(), 37 + 8);
    for case in cases {
        let files = case["files"].as_object().unwrap().iter();
        write_tree(root, files.map(|(path, text)| (path.as_str(), text.as_str().unwrap())));
        let outcome = call(&case, json!({"grains": case["grains"], "pillar_mask_output": false}));
        let (name, items) = (&case["name"], &outcome.json()["local"]);
        if case["error"] == true {
            let only_errors =
                items.as_object().unwrap().len() == 1 && items["_errors"][0].is_string();
            assert!(only_errors && outcome.code == 1, "{name}: {outcome:#?}");
        } else {
            assert_eq!((items, outcome.code), (&case["expect"], 0), "{name}");
        }
    }
}

#[test]
fn a_masterless_minion_gets_salts_pillar() {
    let fleet = Fleet::new();
    let root = fleet.dir().join("pillar");
    run_cases(&root, |case, settings| {
        let mut minion = fleet.prepare_minion(case["id"].as_str().unwrap(), &[], settings);
        minion.configure(json!({"pillar_roots": {"base": [root]}, "file_client": "local"}));
        minion.configure(case.get("config").cloned().unwrap_or(json!({})));
        minion.call(&["--local", "--out=json", "pillar.items"])
    });
}

#[test]
fn a_minion_gets_salts_pillar_through_a_master() {
    let fleet = Fleet::new();
    let root = fleet.dir().join("pillar");
    let with_groups = CASES.lines().find(|line| line.contains("\"nodegroups\"")).unwrap();
    let mut settings = serde_json::from_str::<Value>(with_groups).unwrap()["config"].take();
    settings["pillar_roots"] = json!({"base": [root]});
    let master = fleet.master("m1", settings);
    // Cases share ids, so they share one key.
    let shared = fleet.dir().join("minion");
    run_cases(&root, |case, mut settings| {
        settings["root_dir"] = json!(shared);
        let minion = fleet.prepare_minion(case["id"].as_str().unwrap(), &[&master], settings);
        minion.call(&["--timeout=30", "--out=json", "pillar.items"])
    });
}

#[test]
fn answers_are_masked_unless_asked_and_a_default_never_is() {
    let fleet = Fleet::new();
    let app = "db: {password: s3cret, port: 1, hosts: [a], unset: ~}";
    let (master, _) = master_of(&fleet, &[TOP, ("app.sls", app)]);
    let mine = json!({"port": {"mine_function": "pillar.get", "key": "db:port"}});
    let minion = fleet.minion("a", &[&master], json!({"mine_functions": mine}));
    let db = json!({"password": MASK, "port": MASK, "hosts": [MASK], "unset": null});
    for (call, expected) in [
        (&["pillar.items"][..], json!({"db": db})),
        (&["pillar.items", "db:port", "unmask=True"], json!({"db:port": 1})),
        (&["pillar.item", "db:port", "no"], json!({"db:port": MASK, "no": ""})),
        (&["pillar.get", "db:password"], json!(MASK)),
        (&["pillar.get", "db/hosts/0", "delimiter=/", "unmask=True"], json!("a")),
        (&["pillar.get", "db:no", "d"], json!("d")),
        (&["pillar.get", "db:hosts", "[z]", "merge=True", "unmask=True"], json!(["z", "a"])),
        (&["pillar.keys", "db"], json!(["password", "port", "hosts", "unset"])),
        (&["pillar.ls"], json!(["db"])),
        (
            &["pillar.obfuscate"],
            json!({"db": {"password": "<str>", "port": "<int>", "hosts": ["<str>"], "unset": "<NoneType>"}}),
        ),
        (&["config.get", "db:port"], json!(MASK)),
        (&["config.get", "db:port", "unmask=True"], json!(1)),
    ] {
        assert_eq!(master.job(&[&["a"], call].concat())["a"], expected, "{call:?}");
    }
    wait_until("the mine to hold the port", || {
        minion.answer(&["mine.get", "a", "port"]) == json!({"a": 1})
    });
    assert_eq!(master.answer(&["pillar.show_pillar", "a"])["db"]["password"], "s3cret");
}

#[test]
fn a_refresh_updates_every_read_and_a_broken_pillar_is_never_an_empty_one() {
    let fleet = Fleet::new();
    let (mut master, root) = master_of(&fleet, &[TOP, ("app.sls", "v: 1")]);
    let minion = unmasked(&fleet, "a", &master);
    let get =
        |master: &Master| master.brine(&["--static", "--out=json", "a", "pillar.get", "v", "d"]);
    let write = |text| fs::write(root.join("app.sls"), text).unwrap();
    assert_eq!(get(&master).json()["a"], 1);

    write("v: {{ grains.get('role', 2) }}");
    assert_eq!(master.job(&["a", "pillar.items"])["a"], json!({"v": 2}));
    assert_eq!(get(&master).json()["a"], 1);
    assert_eq!(minion.answer(&["saltutil.refresh_pillar"]), true);
    assert_eq!(get(&master).json()["a"], 2);
    master.job(&["a", "grains.setval", "role", "db"]);
    assert_eq!(get(&master).json()["a"], "db");

    write("other_minion: s3cret\nv: {{ typo }}\n");
    let told = master.brine(&["a", "saltutil.refresh_pillar"]).fails(1, "app.sls, line 2");
    assert!(!told.stdout.contains("other_minion"), "{told:?}");
    get(&master).fails(1, "there is no pillar");
    master.brine(&["a", "config.get", "v", "d"]).fails(1, "there is no pillar");
    master.brine(&["a", "pillar.items"]).fails(1, "_errors");
    master.run(&["pillar.show_pillar", "a"]).fails(1, "`typo` is undefined");
    assert!(master.log().contains("`typo` is undefined"));
    assert!(!(master.log() + &minion.log()).contains("s3cret"));

    fs::remove_dir_all(&root).unwrap();
    get(&master).fails(1, "cannot open the directory");
    write_tree(&root, [TOP, ("app.sls", "v: 3")]);
    assert_eq!(get(&master).json()["a"], 3);

    master.stop();
    minion.call(&["pillar.get", "v", "d"]).fails(1, "there is no pillar");
}

#[test]
fn a_minion_gets_only_its_own_pillar_and_no_symlink_escapes_the_root() {
    let fleet = Fleet::new();
    let top = "base:\n  db: [db]\n  'G@id:db': [db]\n  '*': [app]\n  linked: [link]";
    let app = "me: {{ grains.id }} {{ opts.id }} {{ grains.get('rack') }}";
    let (master, root) =
        master_of(&fleet, &[("top.sls", top), ("db.sls", "key: k"), ("app.sls", app)]);
    std::os::unix::fs::symlink(fleet.write("outside.sls", "key: k"), root.join("link.sls"))
        .unwrap();
    let mut web = fleet.prepare_minion("web", &[&master], json!({"grains": {"id": "db"}}));
    web.configure(json!({"pillar_mask_output": false}));
    assert_eq!(web.answer(&["pillar.items"]), json!({"me": "web web None"}));
    assert_eq!(
        master.answer(&["pillar.show_pillar", "db", "rack=7"]),
        json!({"key": "k", "me": "db db 7"})
    );
    master.run(&["pillar.show_pillar", "linked"]).fails(1, "a link leads out of the root");
}

#[test]
fn a_pillar_may_be_larger_than_a_message() {
    let fleet = Fleet::new();
    let app = "big: {{ 'é' * 5000000 }}.\nresources: {vm: {}}";
    let (master, _) = master_of(&fleet, &[TOP, ("app.sls", app)]);
    let minion = fleet.prepare_minion("a", &[&master], json!({"pillar_mask_output": false}));
    let outcome = minion.call(&["--out=json", "pillar.get", "big"]).ok();
    assert!(outcome.json()["local"] == "é".repeat(5_000_000) + ".");
    assert!(
        outcome.stderr.contains("resource_sources") && master.log().contains("resource_sources")
    );
}

#[test]
fn a_minion_chooses_one_environment_by_setting_or_argument() {
    let fleet = Fleet::new();
    let root = fleet.dir().join("pillar");
    let qa = "qa: {'*': [app]}";
    write_tree(
        &root,
        [("b/top.sls", TOP.1), ("b/app.sls", "b: 1"), ("q/top.sls", qa), ("q/app.sls", "q: 1")],
    );
    let roots = json!({"pillar_roots": {"base": [root.join("b")], "qa": [root.join("q")]}});
    let master = fleet.master("m1", roots);
    let minion = fleet.prepare_minion("a", &[&master], json!({"pillarenv": "qa"}));
    assert_eq!(minion.answer(&["pillar.keys"]), json!(["q"]));
    assert_eq!(minion.answer(&["pillar.items", "pillarenv=base"]), json!({"b": MASK}));
    minion.call(&["pillar.items", "pillarenv=prod"]).fails(1, "no pillar environment `prod`");
    assert_eq!(master.answer(&["pillar.show_pillar"]), json!({"b": 1, "q": 1}));
}

#[test]
fn the_daemon_keeps_its_pillar_while_no_master_answers() {
    let fleet = Fleet::new();
    let (mut master, _) = master_of(&fleet, &[TOP, ("app.sls", "v: 1")]);
    let minion = unmasked(&fleet, "a", &master);
    master.job(&["a", "saltutil.refresh_pillar"]);
    master.stop();
    minion.call(&["saltutil.refresh_pillar"]).fails(1, "there is no pillar");

    fs::write(fleet.dir().join("pillar/app.sls"), "v: 2").unwrap();
    master.start();
    wait_until("the minion to sign on", || master.brine(&["a", "test.ping"]).code == 0);
    assert_eq!(master.job(&["a", "pillar.get", "v"])["a"], 1);
}

#[test]
fn minions_that_refresh_together_each_get_their_own_pillar_with_the_last_edit() {
    let fleet = Fleet::new();
    let (master, root) = master_of(&fleet, &[TOP, ("app.sls", "")]);
    let ids = ["a", "b", "c", "d"];
    let _minions = ids.map(|id| unmasked(&fleet, id, &master));
    for edit in 0..5 {
        fs::write(root.join("app.sls"), format!("v: {{{{ grains.id }}}}{edit}")).unwrap();
        master.job(&["*", "saltutil.refresh_pillar"]);
        let expected = Value::from_iter(ids.map(|id| (id, format!("{id}{edit}"))));
        assert_eq!(master.job(&["*", "pillar.get", "v"]), expected);
    }
}

/// A gpg home directory. Dropping this stops its agent.
struct Keyring(PathBuf);

impl Keyring {
    fn new(fleet: &Fleet) -> Self {
        let keys = Self(fleet.dir().join("gpg"));
        fs::create_dir(&keys.0).unwrap();
        keys.run("gpg", &["--batch", "--passphrase=", "--quick-gen-key", "test", "future-default"])
            .ok();
        keys
    }

    fn encrypt(&self, text: &str) -> String {
        let plain = self.0.join("plain");
        fs::write(&plain, text).unwrap();
        self.run("gpg", &["--batch", "-aer", "test", "-o-", plain.to_str().unwrap()]).ok().stdout
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Outcome {
        Outcome::of(Command::new(program).arg("--homedir").arg(&self.0).args(arguments))
    }
}

impl Drop for Keyring {
    fn drop(&mut self) {
        self.run("gpgconf", &["--kill", "gpg-agent"]);
    }
}

#[test]
fn gpg_decrypts_values_and_one_that_it_cannot_is_an_error() {
    let fleet = Fleet::new();
    let keys = Keyring::new(&fleet);
    let message = keys.encrypt("s3: cret");
    let block = String::from_iter(message.lines().map(|line| format!("    {line}\n")));
    let app = format!("#!yaml|gpg\ndb:\n  password: |\n{block}  all: [{}]\n", json!(message));

    let root = fleet.dir().join("pillar");
    let settings = json!({"pillar_roots": {"base": [root]}, "gpg_keydir": keys.0});
    let minion = fleet.prepare_minion("a", &[], settings);
    write_tree(&root, [TOP, ("app.sls", &app)]);
    let db = minion.answer(&["--local", "pillar.get", "db", "unmask=True"]);
    assert_eq!(db, json!({"password": "s3: cret", "all": ["s3: cret"]}));

    let damaged = app.replacen(&message.lines().nth(2).unwrap()[8..24], "AAAAAAAAAAAAAAAA", 1);
    write_tree(&root, [TOP, ("app.sls", &damaged)]);
    minion.call(&["--local", "pillar.items"]).fails(1, "under `password`: gpg cannot decrypt");
}
