//! The mine: what a minion publishes, and which minions can read it.

mod pillar;

use std::fs;

use brine_harness::{Fleet, Master, Minion, wait_until};
use serde_json::{Value, json};

/// The definition of an entry with this value.
fn echo(value: &str) -> Value {
    json!({"mine_function": "test.echo", "text": value})
}

fn send(minion: &Minion, name: &str, arguments: &[&str]) {
    minion.answer(&[&["mine.send", name, "mine_function=test.echo"], arguments].concat());
}

#[track_caller]
fn wait_for_mine(master: &Master, reader: &str, name: &str, expected: Value) {
    wait_until(&format!("the mine to hold {expected}"), || {
        let read = master.brine(&["--static", "--out=json", reader, "mine.get", "*", name]);
        read.code == 0 && read.json()[reader] == expected
    });
}

#[test]
fn minions_read_each_others_entries_by_any_target_and_never_a_resources() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let functions = json!({"grains.get": ["id"], "word": echo("w")});
    let settings =
        json!({"mine_functions": functions, "grains": {"role": "db"}, "dummy_resource_count": 2});
    let a = fleet.minion("a", &[&master], settings);
    let b = fleet.minion("b", &[&master], json!({"mine_functions": {"grains.get": {"key": "id"}}}));
    master.wait_for_count(json!({"dummy": 2}));
    let both = json!({"a": "a", "b": "b"});
    wait_for_mine(&master, "b", "grains.get", both.clone());

    let get = |arguments: &[&str]| b.answer(&[&["mine.get"], arguments].concat());
    assert_eq!(get(&["role:db", "grains.get", "grain"]), json!({"a": "a"}));
    assert_eq!(get(&["[a, b, c]", "grains.get", "tgt_type=list"]), both);
    assert_eq!(get(&["*", "grains.get", "exclude_minion=True"]), json!({"a": "a"}));
    assert_eq!(
        get(&["*", "grains.get,word,none"]),
        json!({"grains.get": both, "word": {"a": "w"}})
    );
    assert_eq!(get(&["*", "[word]"]), json!({"word": {"a": "w"}}));
    assert_eq!(get(&["T@dummy", "grains.get", "compound"]), json!({}));
    b.call(&["mine.get", "a and", "word", "compound"]).fails(1, "a and");
    assert_eq!(a.answer(&["--local", "mine.get", "*", "grains.get"]), json!({"a": "a"}));
    assert_eq!(a.answer(&["--local", "mine.get", "b", "grains.get"]), json!({}));

    send(&a, "extra", &["{n: [1]}"]);
    master.job(&["a", "mine.update"]);
    assert_eq!(get(&["a", "extra"]), json!({"a": {"n": [1]}}));
    master.job(&["a", "mine.update", "clear=True"]);
    master.job(&["a", "mine.delete", "word"]);
    master.job(&["b", "mine.flush"]);
    let left = json!({"grains.get": {"a": "a"}});
    assert_eq!(get(&["*", "extra,word,grains.get"]), left);

    drop(a);
    master.restart();
    assert_eq!(get(&["*", "extra,word,grains.get"]), left);
}

#[test]
fn allow_tgt_admits_only_the_minions_that_it_selects() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"nodegroups": {"dbs": "G@role:db"}}));
    let secret = json!([{"mine_function": "test.echo"}, "s", {"allow_tgt": "d*"}]);
    let owner = fleet.minion("owner", &[&master], json!({"mine_functions": {"glob": secret}}));
    let db = fleet.minion("db", &[&master], json!({"grains": {"role": "db"}}));
    let web = fleet.minion("web", &[&master], json!({}));
    owner.answer(&["mine.update"]);
    send(&owner, "open", &["s"]);
    send(&owner, "grain", &["s", "allow_tgt=role:db", "allow_tgt_type=grain"]);
    send(&owner, "list", &["s", "allow_tgt=[web, owner]", "allow_tgt_type=list"]);
    send(&owner, "group", &["s", "allow_tgt=dbs", "allow_tgt_type=nodegroup"]);
    send(&owner, "broken", &["s", "allow_tgt=not N@absent", "allow_tgt_type=compound"]);

    let readable = |reader: &Minion| {
        let found = reader.answer(&["mine.get", "*", "open,glob,grain,list,group,broken"]);
        Vec::from_iter(found.as_object().unwrap().keys().cloned())
    };
    assert_eq!(readable(&db), ["glob", "grain", "group", "open"]);
    assert_eq!(readable(&web), ["list", "open"]);
    assert_eq!(readable(&owner), ["list", "open"]);
    owner.call(&["mine.send", "test.arg", "allow_tgts=db"]).fails(1, "use `allow_tgt`");
}

#[test]
fn the_daemon_refreshes_the_mine_and_one_failing_function_affects_no_other() {
    let fleet = Fleet::new();
    let (master, file) = (fleet.master("m1", json!({})), fleet.write("value", "1"));
    let functions = json!({"cmd.run": [format!("cat {}", file.display())], "test.pong": []});
    let settings = json!({"mine_functions": functions, "mine_interval": 0.005});
    let mut minion = fleet.minion("a", &[&master], settings);
    wait_for_mine(&master, "a", "cmd.run", json!({"a": "1"}));
    fleet.write("value", "2");
    wait_for_mine(&master, "a", "cmd.run", json!({"a": "2"}));
    minion.wait_for_log("`test.pong` was not updated");
    master.brine(&["a", "mine.update"]).fails(1, "Did you mean test.ping?");

    minion.configure(json!({"mine_functions": {"test.ping": {"allow_tgt_type": "grain"}}}));
    minion.call(&["test.ping"]).fails(1, "mine_functions: `test.ping`: `allow_tgt_type` needs");
}

#[test]
fn entries_written_under_an_old_key_are_discarded() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let [old, reader, new] =
        ["a", "b", "a"].map(|id| fleet.prepare_minion(id, &[&master], json!({})));
    send(&old, "word", &["old"]);
    send(&old, "other", &["old"]);
    let read = || reader.answer(&["mine.get", "a", "word,other"]);
    assert_eq!(read(), json!({"word": {"a": "old"}, "other": {"a": "old"}}));
    master.key(&["-y", "-d", "a"]).ok();
    assert_eq!(read(), json!({}));

    assert_eq!(new.answer(&["mine.get", "a", "word"]), json!({}));
    assert_eq!(read(), json!({}));
    send(&new, "word", &["new"]);
    assert_eq!(read(), json!({"word": {"a": "new"}}));
}

#[test]
fn a_master_that_was_away_catches_up_and_a_wiped_minion_is_not_ignored() {
    let fleet = Fleet::new();
    let [m1, mut m2] = ["m1", "m2"].map(|id| fleet.master(id, json!({})));
    let mut minion = fleet.minion("a", &[&m1, &m2], json!({}));
    m2.kill();
    ["1", "2", "3"].into_iter().for_each(|value| send(&minion, "word", &[value]));
    m2.start();
    wait_for_mine(&m2, "a", "word", json!({"a": 3}));

    minion.kill();
    fs::remove_dir_all(minion.data_dir().join("mine")).unwrap();
    send(&minion, "word", &["afresh"]);
    assert_eq!(minion.answer(&["mine.get", "a", "word"]), json!({"a": "afresh"}));
    drop((m1, m2));
    minion.call(&["mine.get", "a", "word"]).fails(1, "the master at");
    minion.call(&["mine.flush"]).fails(1, "sends it when it next signs on");
}

#[test]
fn calls_at_the_same_time_lose_no_entry() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("a", &[&master], json!({}));
    let names = ["e", "f", "g", "h", "i", "j"];
    std::thread::scope(|scope| {
        for name in names {
            scope.spawn(|| send(&minion, name, &["x", "--timeout=60"]));
        }
    });
    let found = minion.answer(&["mine.get", "a", &names.join(",")]);
    assert_eq!(Vec::from_iter(found.as_object().unwrap().keys()), names);
}

#[test]
fn an_answer_larger_than_a_message_arrives_whole_and_a_mine_past_the_limit_is_refused() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let minions = ["a", "b", "c"].map(|id| fleet.minion(id, &[&master], json!({})));
    let value = "x".repeat(3 << 20);
    let cat = format!("cat {}", fleet.write("value", &value).display());
    master.job(&["*", "mine.send", "big", "mine_function=cmd.run", &cat]);
    minions[0].call(&["mine.send", "more", "mine_function=cmd.run", &cat]).fails(1, "is 4 MiB");
    let found = master.job(&["a", "mine.get", "*", "big,more"])["a"].take();
    assert!(found == json!({"big": {"a": value, "b": value, "c": value}}));
}
