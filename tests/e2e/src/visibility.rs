//! What a user with limited rules sees. Everything that is hidden from them contains [`MARKER`].

mod jobs;
mod streams;

use brine_harness::{Fleet, Master, Minion, Outcome, require, wait_until};
use brine_runtime::clock::Timestamp;
use brine_wire::minion::jobs::Jid;
use nix::unistd::Uid;
use serde_json::{Value, json};

use crate::access::command_of;

const MARKER: &str = "zzq";

const VMS: &str = "id,team,note\nvm1,a,one\nvm2,a,two\nzzq3,zzq,zzq\n";

/// The users of the host, by what they see.
const WEB: &str = "nobody";
const NOT_DB: &str = "daemon";
const NO_HOST: &str = "bin";

fn settings(fleet: &Fleet) -> Value {
    std::fs::create_dir(fleet.dir().join("pillar")).unwrap();
    let top = fleet.write("pillar/top.sls", "base: {'*': [all], 'role:zzq': [match: grain, db]}");
    fleet.write("pillar/all.sls", "tier: gold");
    fleet.write("pillar/db.sls", "password: zzq");
    json!({
        "pillar_roots": {"base": [top.parent()]},
        "publisher_acl": {
            WEB: [
                {"G@role:web": ["test.*", "grains.item"]},
                {"web1": ["pillar.items"]},
                {"T@vm and G@team:a": ["test.ping", "grains.item"]},
                "@runner",
            ],
            NOT_DB: [{"not zzq-db and not T@vm and not T@zzqtype": ["test.ping"]}, "@runner"],
            NO_HOST: ["@runner"],
        },
    })
}

/// Each host has a package. `web1` also manages the VMs, and `zzq-db` a type of its own.
fn hosts(fleet: &Fleet, masters: &[&Master]) -> [Minion; 3] {
    let minions = [("web1", "web"), ("web2", "web"), ("zzq-db", MARKER)].map(|(id, role)| {
        let packages = fleet.write(&format!("{id}.csv"), format!("id,{role}key\nbash,{role}\n"));
        let mut sources = json!({"package": {"file": packages, "per_host": true}});
        match id {
            "web1" => sources["vm"] = json!({"file": fleet.write("vms.csv", VMS)}),
            "web2" => {}
            _ => sources["zzqtype"] = json!({"file": fleet.write("other.csv", "id\nzzq4\n")}),
        }
        let grains = json!({"role": role, format!("{role}grain"): 1});
        let mine = json!({"name": {"mine_function": "grains.get", "key": "id"}});
        let settings =
            json!({"grains": grains, "resource_sources": sources, "mine_functions": mine});
        fleet.minion(id, masters, settings)
    });
    for master in masters {
        master.wait_for_count(json!({"package": 3, "vm": 3, "zzqtype": 1}));
    }
    minions
}

struct User<'a>(&'a str, &'a Fleet, &'a Master);

impl User<'_> {
    /// Fails the test if the output has anything hidden.
    #[track_caller]
    fn run(&self, words: &[&str]) -> Outcome {
        let outcome = Outcome::of(&mut command_of(self.0, self.1, self.2, words));
        let output = [&*outcome.stdout, &*outcome.stderr].concat();
        assert!(!output.contains(MARKER), "{words:?} as {}: {outcome:?}", self.0);
        outcome
    }

    #[track_caller]
    fn runner(&self, words: &[&str]) -> Outcome {
        self.run(&[&["brine-run", "--out=json"], words].concat())
    }

    #[track_caller]
    fn answer(&self, words: &[&str]) -> Value {
        self.runner(words).ok().json()
    }

    /// The rows of a listing, without its header.
    #[track_caller]
    fn rows(&self, words: &[&str]) -> String {
        let outcome = self.run(&[&["brine-run"], words, &["format=csv"]].concat()).ok();
        Vec::from_iter(outcome.stdout.lines().skip(1)).join(" ")
    }

    #[track_caller]
    fn preview(&self, target: &str) -> String {
        let outcome = self.run(&["brine", "--preview-target", "--out=json", "-C", target]);
        serde_json::from_value::<Vec<String>>(outcome.ok().json()).unwrap().join(" ")
    }
}

fn keys(map: &Value) -> String {
    let mut keys = Vec::from_iter(map.as_object().unwrap().keys().cloned());
    keys.sort();
    keys.join(" ")
}

fn check_inventory(fleet: &Fleet, masters: &[&Master]) {
    let _hosts = hosts(fleet, masters);
    let master = masters[masters.len() - 1];
    master.wait_for_answer(&["mine.get", "*", "name"], |mine| keys(mine) == "web1 web2 zzq-db");
    master.job(&["-C", "T@minion", "saltutil.refresh_pillar"]);
    let web = User(WEB, fleet, master);

    assert_eq!(web.answer(&["resource.count"]), json!({"package": 2, "vm": 2}));
    assert_eq!(web.answer(&["resource.count", "tgt=T@vm", "by=note"]), json!({"one": 1, "two": 1}));
    assert_eq!(web.preview("*"), "vm1 vm2 web1 web2");
    assert_eq!(web.preview("T@package and not web1/*"), "web2/bash");
    assert_eq!(keys(&web.answer(&["cache.grains"])), "web1 web2");
    assert_eq!(keys(&web.answer(&["mine.get", "*", "name"])), "web1 web2");
    assert_eq!(web.answer(&["manage.status"]), json!({"up": ["web1", "web2"], "down": []}));
    assert_eq!(keys(&web.answer(&["resource.schema"])), "minion package vm");
    assert_eq!(keys(&web.answer(&["resource.status"])["web1"]), "package");
    assert_eq!(web.answer(&["resource.show_grains", "vm", "vm1"])["note"], "one");
    assert_eq!(web.answer(&["resource.show_grains", "vm", "zzq3"]), Value::Null);
    assert_eq!(web.answer(&["resource.show_grains", "minion", "zzq-db"]), Value::Null);
    let counts = "SELECT (SELECT count(*) FROM minion), (SELECT count(*) FROM package), \
        group_concat(id, '+') FROM vm";
    assert_eq!(web.rows(&["resource.query", counts]), "2,2,vm1+vm2");
    assert!(web.rows(&["resource.list", "fields=*"]).contains("web2/bash"));
    web.answer(&["resource.list_grains"]);
    web.answer(&["resource.conflicts"]);

    // Each of these would name something hidden, as it does for root.
    for words in [
        &["brine", "--preview-target", "-C", "G@zzgrain:1"][..],
        &["brine", "-C", "G@zzgrain:1", "test.ping"],
        &["brine-run", "resource.count", "tgt=T@package and G@zzkey:1"],
        &["brine-run", "resource.query", "SELECT zzkey FROM package"],
        &["brine-run", "resource.query", "SELECT * FROM zztype"],
        &["brine-run", "resource.query", "SELECT * FROM package"],
        &["brine-run", "resource.query", "SELECT sum(team) FROM vm WHERE team LIKE 'z%'"],
        &["brine-run", "resource.changes", "minion=zz-db"],
        &["brine-run", "resource.changes"],
        &["brine-run", "resource.status"],
        &["brine", "--preview-target", "-Q", "SELECT id FROM minion"],
    ] {
        let root = master.client(words[0], &words[1..]);
        assert!([root.stdout, root.stderr].concat().contains(MARKER), "{words:?}");
        web.run(words);
        User(NO_HOST, fleet, master).run(words);
    }
    let explained = web.run(&["brine", "--explain", "-C", "G@role:z*q"]);
    assert!(explained.stdout.contains("G@role:z*q") && !explained.stdout.contains("scan"));
    let everyone = ["brine", "-s", "--out=json", "-Q", "SELECT id FROM minion", "test.ping"];
    assert_eq!(keys(&web.run(&everyone).ok().json()), "web1 web2");

    assert_eq!(web.preview("I@tier:gold"), "web1");
    assert_eq!(web.preview("T@minion and not I@tier:none"), "web1");
    let warned = web.run(&["brine", "-I", "password:z*", "test.ping"]).stderr;
    assert!(warned.contains("pillar.items: web2") && warned.contains("No minions"), "{warned}");
    assert_eq!(web.answer(&["pillar.show_pillar", "web1"]), json!({"tier": "gold"}));
    for words in [
        &["pillar.show_pillar", "web2"][..],
        &["pillar.show_pillar", "web1", "role=zzq"],
        &["pillar.show_pillar"],
        &["resource.refresh", "zzq-db"],
        &["manage.down", "removekeys=True"],
        &["fileserver.file_list"],
    ] {
        web.runner(words).fails(1, "permission denied");
    }

    let not_db = User(NOT_DB, fleet, master);
    assert_eq!(not_db.rows(&["resource.query", "SELECT id FROM package"]), "web1/bash web2/bash");
    assert_eq!(not_db.answer(&["resource.count"]), json!({"package": 2}));
    let no_host = User(NO_HOST, fleet, master);
    for words in [&["resource.count"][..], &["resource.query", "SELECT id FROM vm"]] {
        let outcome = no_host.runner(words).ok();
        assert!(outcome.stderr.contains("no rule lets you") && !outcome.stdout.contains("vm"));
    }

    // One VM leaves the user's team, and then its note changes.
    let at = Jid(Timestamp::now().0).format("at=%Y-%m-%dT%H:%M:%S.%6fZ");
    fleet.write("vms.csv", VMS.replace("vm2,a,two", "vm2,zzq,zzq"));
    master.run(&["resource.refresh", "web1", "vm"]).ok();
    let changes = || {
        let rows = web.runner(&["resource.changes", "type=vm"]).ok().stdout;
        let rows = rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        Vec::from_iter(rows.map(|row| json!([row["id"], row["change"]])))
    };
    wait_until("the change", || changes().len() == 3);
    assert_eq!(json!(changes()), json!([["vm1", "added"], ["vm2", "added"], ["vm2", "removed"]]));
    assert_eq!(web.rows(&["resource.query", counts]), "2,2,vm1");
    assert_eq!(web.rows(&["resource.query", counts, &at]), "2,2,vm1+vm2");
}

#[test]
fn a_user_sees_only_their_part_of_the_inventory() {
    require!(Uid::effective().is_root(), "root");
    let fleet = Fleet::new();
    check_inventory(&fleet, &[&fleet.master("m1", settings(&fleet))]);
}

#[test]
fn a_user_sees_only_their_part_of_a_sharded_inventory() {
    require!(Uid::effective().is_root(), "root");
    let fleet = Fleet::new();
    let mut settings = settings(&fleet);
    settings["cluster_cache_routing"] = json!({"resource_grains": "ring", "grains": "ring"});
    settings["cluster_ring_replicas"] = 1.into();
    let masters: [Master; 3] = fleet.cluster(settings);
    check_inventory(&fleet, &masters.each_ref());
}
