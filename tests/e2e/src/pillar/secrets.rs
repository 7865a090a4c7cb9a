//! Decrypted secrets never appear on disk, in a backup, or in anything that a minion sends.

use brine_harness::{previous_release, wait_for, wait_for_equal_digests, wait_until_formed};

use super::*;

const PASSWORD: &str = "Zq7'hK2\"vLm9Xw4R";
const KEY_LINES: [&str; 2] = ["MIIEvQ1bN8dTfG5y", "cU3sJp6oWe0AkB+h"];

/// A substring of each secret that no quoting changes.
const SECRET_FRAGMENTS: [&str; 3] = ["vLm9Xw4R", KEY_LINES[0], KEY_LINES[1]];

const SLS: &str = r#"
{{ pillar.out }}/key:
  file.managed:
    - contents_pillar: db:key
{{ pillar.out }}/shown:
  file.managed:
    - contents_pillar: db:key
    - show_changes: True
{{ pillar.out }}/conf:
  file.managed:
    - contents: {{ ('user = app\npassword = ' ~ pillar.db.password) | json }}
{{ ('echo ' ~ pillar.db.password | quote ~ '; exit 1') | json }}: cmd.run
tell:
  event.send:
    - name: {{ ('app/' ~ pillar.db.password) | json }}
    - data: {{ pillar.db | json }}
"#;

/// A pillar with two secrets, and the states that use them.
struct Tree {
    keys: Keyring,
    settings: Value,
    pillar: PathBuf,
    out: PathBuf,
}

impl Tree {
    fn new(fleet: &Fleet) -> Self {
        let [pillar, srv, out] = ["pillar", "srv", "out"].map(|name| fleet.dir().join(name));
        let keys = Keyring::new(fleet);
        let settings = json!({
            "pillar_roots": {"base": [pillar]}, "file_roots": {"base": [srv]}, "gpg_keydir": keys.0,
        });
        write_tree(&srv, [("app.sls", SLS)]);
        let conf = "user = root\npassword = an-earlier-one\n";
        write_tree(&out, [("key", "old\n"), ("shown", "old\n"), ("conf", conf)]);
        let tree = Self { keys, settings, pillar, out };
        tree.write_pillar(json!({}));
        tree
    }

    fn write_pillar(&self, mut more: Value) {
        let key = self.keys.encrypt(&format!("{}\n", KEY_LINES.join("\n")));
        more["db"] = json!({"password": self.keys.encrypt(PASSWORD), "key": key, "role": "main"});
        more["out"] = json!(self.out);
        write_tree(&self.pillar, [TOP, ("app.sls", &format!("#!json|gpg\n{more}"))]);
    }
}

fn has_secret(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    SECRET_FRAGMENTS.iter().any(|secret| text.contains(secret))
}

/// The files under a directory that hold a secret.
fn leaks(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let leaks = paths.flat_map(|path| match path.is_dir() {
        true => leaks(&path),
        false => Vec::from_iter(fs::read(&path).is_ok_and(|it| has_secret(&it)).then_some(path)),
    });
    leaks.collect()
}

#[track_caller]
fn assert_no_leak(directories: &[&Path]) {
    let found = Vec::from_iter(directories.iter().flat_map(|directory| leaks(directory)));
    assert!(found.is_empty(), "{found:?}");
}

#[track_caller]
fn assert_masked(text: &str) {
    assert!(text.contains(MASK) && !has_secret(text.as_bytes()), "{text}");
}

fn by_password(master: &Master) -> Vec<String> {
    master.preview(&["-I", "db:password:Zq7*"])
}

#[test]
fn a_state_run_writes_the_secrets_to_their_files_and_to_nothing_else() {
    let fleet = Fleet::new();
    let tree = Tree::new(&fleet);
    let master = fleet.master("m1", tree.settings.clone());
    let minion = fleet.minion("a", &[&master], json!({}));
    let applied = master.brine(&["--static", "--out=json", "a", "state.apply", "app"]);
    assert_masked(&applied.stdout);
    let results = applied.json()["a"].take();
    let results = Vec::from_iter(results.as_object().unwrap().values());
    let diffs = [0, 1, 2].map(|n| results[n]["changes"]["diff"].as_str().unwrap());
    assert_eq!(diffs[0], "<show_changes=False>");
    assert!(diffs[1].contains(&format!("+{MASK}\n+{MASK}\n")), "{}", diffs[1]);
    let conf = format!("-user = root\n-password = {MASK}\n+user = app\n+password = {MASK}\n");
    assert!(diffs[2].ends_with(&conf), "{}", diffs[2]);
    assert_eq!(
        (&results[3]["changes"]["stdout"], &results[3]["result"]),
        (&json!(MASK), &json!(false))
    );
    assert_eq!(leaks(&tree.out).len(), 3);
    assert_eq!(master.events("app/*")[0].1["data"]["role"], "main");

    let conf = format!("cat {}/conf", tree.out.display());
    for call in [&["state.show_sls", "app"][..], &["cmd.run", &conf], &["pillar.items"]] {
        assert_masked(&master.job(&[&["a"], call].concat()).to_string());
    }
    assert_masked(&minion.call(&["state.apply", "app"]).stdout);
    master.brine(&["a", "mine.send", "pillar.get", "db"]).fails(1, "add unmask=True");
    assert_eq!(minion.answer(&["mine.get", "a", "pillar.get"]), json!({}));
    assert_masked(&master.run(&["state.event", "follow=False"]).ok().stdout);
    assert_eq!(by_password(&master), ["a"]);

    let backup = fleet.dir().join("backup");
    master.answer(&["backup.create", backup.to_str().unwrap()]);
    assert_no_leak(&[master.dir(), minion.dir(), &backup]);
    assert!(
        master.pki_dir().join("pillar.key").exists() && !backup.join("pki/pillar.key").exists()
    );
}

#[test]
fn only_a_call_that_asks_to_unmask_shows_a_secret() {
    let fleet = Fleet::new();
    let tree = Tree::new(&fleet);
    let master = fleet.master("m1", tree.settings.clone());
    let (minion, _open) =
        (fleet.minion("a", &[&master], json!({})), unmasked(&fleet, "b", &master));
    for function in ["pillar.get", "config.get"] {
        let get = |more: &[&str]| master.job(&[&["*", function, "db:password"], more].concat());
        assert_eq!(get(&[]), json!({"a": MASK, "b": PASSWORD}));
        assert_eq!(get(&["unmask=True"]), json!({"a": PASSWORD, "b": PASSWORD}));
    }
    assert_eq!(master.job(&["*", "test.echo", PASSWORD]), json!({"a": MASK, "b": MASK}));
    master.job(&["a", "mine.send", "pillar.get", "db:password", "unmask=True"]);
    assert_eq!(minion.answer(&["mine.get", "a", "pillar.get"]), json!({"a": PASSWORD}));
    master.job(&["a", "mine.send", "test.echo", PASSWORD, "unmask=True"]);
    assert_eq!(minion.answer(&["mine.get", "a", "test.echo"]), json!({"a": PASSWORD}));
}

#[test]
fn scheduled_returns_and_events_that_wait_for_a_master_are_stored_masked() {
    let fleet = Fleet::new();
    let tree = Tree::new(&fleet);
    let (secret, ticks) = (tree.keys.encrypt(PASSWORD), fleet.write("ticks", ""));
    let tick = json!({
        "function": "cmd.run", "seconds": 1, "metadata": {"token": secret},
        "args": [format!("echo >> {}; echo \"$TOKEN\"", ticks.display())], "kwargs": {"env": {"TOKEN": secret}},
    });
    let tell =
        json!({"function": "event.send", "seconds": 1, "args": ["app/x", {"token": secret}]});
    tree.write_pillar(json!({"schedule": {"tick": tick, "tell": tell}}));
    let mut master = fleet.master("m1", tree.settings.clone());
    let mut minion = fleet.minion("a", &[&master], json!({}));
    let count = || fs::read_to_string(&ticks).unwrap().len();
    wait_until("the schedule", || count() > 0);
    master.kill();
    let before = count();
    wait_until("runs without a master", || count() > before + 1);
    minion.stop();
    assert_no_leak(&[minion.dir()]);

    master.start();
    minion.start();
    let is_tick = |(_, body): &(String, Value)| body["schedule"] == "tick";
    let (_, run) = wait_for("a return", || master.events("salt/job/*").into_iter().rfind(is_tick));
    assert_eq!([&run["return"], &run["metadata"]["token"]], [MASK; 2]);
    wait_until("an event", || !master.events("app/x").is_empty());
    assert_no_leak(&[master.dir(), minion.dir()]);
}

#[test]
fn secrets_decrypted_by_a_minion_are_masked_in_returns_and_errors() {
    let fleet = Fleet::new();
    let tree = Tree::new(&fleet);
    let whole = tree.keys.encrypt(&format!("db:\n  password: {}\n", json!(PASSWORD)));
    write_tree(&tree.pillar, [TOP, ("app.sls", &format!("#!gpg|yaml\n{whole}"))]);
    let own = json!({"own": {"test.nop": [{"name": tree.keys.encrypt(KEY_LINES[0])}]}});
    let wrong = "x: {file.managed: [name: {{ pillar.db.password | json }}]}";
    write_tree(
        &fleet.dir().join("srv"),
        [("own.sls", &*format!("#!json|gpg\n{own}")), ("wrong.sls", wrong)],
    );
    let minion = fleet.prepare_minion("a", &[], tree.settings.clone());
    assert_masked(&minion.call(&["--local", "state.apply", "own"]).ok().stdout);
    assert_masked(&minion.call(&["--local", "state.apply", "wrong"]).fails(1, "absolute").stdout);
}

#[test]
fn a_cache_without_its_key_is_discarded_gives_no_wrong_answer_and_refills() {
    let fleet = Fleet::new();
    let tree = Tree::new(&fleet);
    let mut master = fleet.master("m1", tree.settings.clone());
    let minion = fleet.minion("a", &[&master], json!({}));
    master.job(&["a", "saltutil.refresh_pillar"]);
    for lost in [master.pki_dir().join("pillar.key"), master.data_dir().join("banks/pillar.redb")] {
        minion.pause();
        master.kill();
        fs::remove_file(lost).unwrap();
        master.start();
        for target in ["I@db:role:main", "not I@db:role:main"] {
            let preview = master.brine(&["--preview-target", "--out=json", "-C", target]);
            assert!(
                preview.json() == json!([]) && preview.stderr.contains("not known: a;"),
                "{preview:?}"
            );
        }
        minion.resume();
        wait_until("the cache to fill", || by_password(&master) == ["a"]);
    }

    // It would be accepted again.
    drop(minion);
    master.key(&["-y", "-d", "a"]).ok();
    master.wait_for_answer(&["cluster.status"], |now| now["banks"]["pillar"]["rows"] == 0);
    assert_no_leak(&[master.dir()]);
}

#[test]
fn a_member_that_lost_its_key_gets_the_pillars_from_its_peers() {
    let fleet = Fleet::new();
    let tree = Tree::new(&fleet);
    let mut masters: [_; 3] = fleet.cluster(tree.settings.clone());
    fleet.prepare_minion("a", &[&masters[0]], json!({})).answer(&["pillar.ls"]);
    wait_for_equal_digests(&masters.each_ref());
    masters[1].kill();
    fs::remove_file(masters[1].pki_dir().join("pillar.key")).unwrap();
    masters[1].start();
    wait_until_formed(&masters.each_ref());
    for master in &masters {
        assert_eq!(by_password(master), ["a"]);
        assert_no_leak(&[master.dir()]);
    }
}

#[test]
fn an_upgrade_encrypts_plaintext_pillars_while_targeting_works_on_each_member() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let tree = Tree::new(&fleet);
    let mut masters: [_; 3] = fleet.prepare_cluster(tree.settings.clone());
    for master in &mut masters {
        master.use_previous_release(true);
        master.start();
    }
    wait_until_formed(&masters.each_ref());
    let fetch =
        |id, master: &Master| fleet.prepare_minion(id, &[master], json!({})).answer(&["pillar.ls"]);
    ["a", "gone"].iter().for_each(|id| drop(fetch(*id, &masters[0])));
    masters[0].key(&["-y", "-d", "gone"]).ok();
    wait_for_equal_digests(&masters.each_ref());
    assert_eq!(leaks(masters[0].dir()), [masters[0].data_dir().join("banks/pillar.redb")]);

    masters[0].stop();
    masters[0].use_previous_release(false);
    masters[0].start();
    assert_no_leak(&[masters[0].dir()]);
    fetch("b", &masters[0]);
    fetch("c", &masters[1]);
    for master in &masters {
        wait_until("all pillars", || by_password(master) == ["a", "b", "c"]);
    }
    assert_no_leak(&[masters[0].dir()]);
}

#[test]
fn a_lone_master_keeps_its_cached_pillars_through_the_upgrade() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let tree = Tree::new(&fleet);
    let mut master = fleet.prepare_master("m1", tree.settings.clone());
    master.use_previous_release(true);
    master.start();
    let mut minion = fleet.prepare_minion("a", &[&master], json!({}));
    minion.use_previous_release(true);
    minion.answer(&["pillar.ls"]);
    master.kill();
    master.use_previous_release(false);
    master.start();
    assert_eq!(by_password(&master), ["a"]);
    assert_eq!(minion.answer(&["pillar.get", "db:password", "unmask=True"]), PASSWORD);
    assert_no_leak(&[master.dir()]);
}
