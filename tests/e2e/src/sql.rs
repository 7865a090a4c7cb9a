//! `resource.query` and `resource.schema`.

mod cluster;
mod limits;
mod targets;

use brine_harness::{Fleet, Master, Minion, Outcome};
use serde_json::{Value, json};

use crate::inventories::{from_file, vms};

/// The example in the manual.
const OLD_OPENSSL: &str = "SELECT m.id FROM package p JOIN minion m ON m.id = p.minion
WHERE p.name = 'openssl' AND p.version < '3.0.14' COLLATE deb AND m.site = 'oslo'";

const VMS: &str = "id,mem,note\nbig,64,=1+1\n\"a,b\",32,\"x: #y\"\nweb1,8,\u{1b}[2J\nodd,16 GB,\n";

/// Starts three hosts with openssl, of which `web1` also has the [`VMS`].
fn hosts(fleet: &Fleet, master: &Master) -> [Minion; 3] {
    let hosts = [("web1", "oslo", "3.0.9-1"), ("web2", "oslo", "3.0.15-1"), ("db", "rome", "1.1")];
    let minions = hosts.map(|(id, site, version)| {
        let file = fleet.write(&format!("{id}.csv"), format!("name,version\nopenssl,{version}\n"));
        let mut sources = json!({"package": {"file": file, "id_field": "name", "per_host": true}});
        if id == "web1" {
            sources["vm"] = json!({"file": fleet.write("vms.csv", VMS)});
        }
        fleet.minion(id, &[master], json!({"grains": {"site": site}, "resource_sources": sources}))
    });
    master.wait_for_count(json!({"package": 3, "vm": 4}));
    minions
}

fn query(master: &Master, sql: &str) -> Outcome {
    master.run(&["resource.query", sql, "format=csv"])
}

#[track_caller]
fn csv(master: &Master, sql: &str) -> String {
    query(master, sql).ok().stdout
}

#[test]
fn a_statement_arrives_as_typed_and_its_cells_stay_text_in_every_format() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _hosts = hosts(&fleet, &master);
    assert_eq!(csv(&master, OLD_OPENSSL), "id\nweb1\n");
    for statement in [
        "SELECT id FROM vm WHERE note='x: #y'",
        "sql=SELECT id\r\nFROM vm\r\nWHERE note = 'x: #y';\r\n",
        "-- it's a=b\nSELECT id FROM vm WHERE mem = 32",
        "\u{feff}SELECT id FROM VM WHERE MEM = 32",
    ] {
        assert_eq!(csv(&master, statement), "id\n\"a,b\"\n", "{statement}");
    }

    let notes = "SELECT id, note FROM vm WHERE id IN ('big', 'web1')";
    assert_eq!(csv(&master, notes), "id,note\nbig,'=1+1\nweb1,?[2J\n");
    let table = master.run(&["resource.query", notes]).ok().stdout;
    assert_eq!(table, "id    note\nbig   =1+1\nweb1  ?[2J\n");
    assert_eq!(csv(&master, "SELECT id FROM vm WHERE 0"), "id\n");
    let repeated = "SELECT v.id, m.id, 7 AS n, 8 AS n, NULL AS \"n:1\" FROM vm v, minion m \
        WHERE v.mem = 64 AND m.site = 'rome'";
    let row = json!({"v.id": "big", "m.id": "db", "n": 7, "n:2": 8, "n:1": null});
    assert_eq!(master.answer(&["resource.query", repeated]), row);

    let large = query(&master, "SELECT id FROM vm WHERE mem > 16 ORDER BY mem").ok();
    assert_eq!(large.stdout, "id\n\"a,b\"\nbig\n");
    assert!(large.stderr.contains("mem"), "{large:?}");
    for (wrong, why) in [
        ("SELECT meem FROM vm", "mem"),
        ("SELECT 1 FROM packages", "package"),
        ("DELETE FROM vm", ""),
    ] {
        assert_eq!(query(&master, wrong).fails(2, why).stdout, "");
    }

    let schema = master.answer(&["resource.schema"]);
    assert_eq!((&schema["package"]["rows"], &schema["minion"]["rows"]), (&json!(3), &json!(3)));
    assert_eq!(schema["vm"]["columns"]["mem"]["rows"], 4);
    let listed = master.run(&["resource.schema", "vm", "format=csv"]).ok().stdout;
    assert!(listed.contains("\nvm,mem,") && !listed.contains("package"), "{listed}");
    master.run(&["resource.schema", "vms"]).fails(2, "no table");
}

#[test]
fn the_rows_are_those_that_resource_list_shows() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"resource_collectors": {"vm": ["b", "a"]}}));
    let start = |id: &str, numbers, colour| {
        fleet.minion(id, &[&master], from_file(&fleet.write(id, vms(numbers, colour))))
    };
    let mut minions =
        [start("a", 0..3, "red"), start("b", 1..4, "blue"), start("c", 3..5, "green")];
    for minion in &minions {
        master.answer(&["resource.refresh", minion.id()]);
    }
    let compare = || {
        let listed = master.run(&["resource.list", "fields=colour", "format=csv"]).ok();
        let queried = query(&master, "SELECT id, 'vm' AS type, minion, colour FROM vm").ok();
        assert_eq!(queried.stdout, listed.stdout);
        assert_eq!(queried.stderr.contains("vm:vm-3"), listed.stderr.contains("vm:vm-3"));
        queried
    };
    assert!(compare().stderr.contains("claimed by several minions"));
    master.brine(&["-Q", "SELECT 'vm:vm-3'", "test.ping"]).fails(1, "claimed by the minions");

    minions[2].stop();
    master.key(&["-y", "-d", "c"]).ok();
    master.wait_for_count(json!({"vm": 4}));
    compare();

    let keys = fleet.dir().join("keys");
    master.key(&["--gen-keys", "new", "--gen-keys-dir", keys.to_str().unwrap()]).ok();
    std::fs::copy(keys.join("new.pub"), master.pki_dir().join("minions/aa")).unwrap();
    master.key(&["-L"]).ok();
    let all = query(&master, "SELECT id, kernel FROM minion").ok();
    assert_eq!(all.stdout, "id,kernel\na,Linux\naa,\nb,Linux\n");
    assert!(all.stderr.contains("not yet known"), "{all:?}");
    assert_eq!(master.preview(&["-Q", "SELECT id FROM minion"]), ["a", "aa", "b"]);
}

/// The current time, as `at` takes it.
fn now() -> String {
    let printed = Outcome::of(std::process::Command::new("date").args(["-u", "+at=%FT%T.%6NZ"]));
    printed.ok().stdout.trim().to_owned()
}

/// Replaces a minion's VMs, and checks that each master can still count the former ones.
fn assert_the_past_is_kept(fleet: &Fleet, masters: &[Master]) {
    let mut settings = from_file(&fleet.write("past", vms(0..600, "red")));
    settings["resource_register_chunk_size"] = 200.into();
    let _minion = fleet.minion("edge", &[&masters[0]], settings);
    masters.iter().for_each(|master| master.wait_for_count(json!({"vm": 600})));
    let before = now();
    fleet.write("past", vms(0..300, "red") + &vms(400..700, "blue"));
    let sql = "SELECT colour, count(*) AS n FROM vm v JOIN minion m ON m.id = v.minion GROUP BY 1";
    for master in masters {
        master.answer(&["resource.refresh", "edge"]);
        assert_eq!(csv(master, sql), "colour,n\nblue,300\nred,300\n");
        let then: Value = master.answer(&["resource.query", sql, &before]);
        assert_eq!(then, json!({"colour": "red", "n": 600}), "{}", master.id());
    }
}

#[test]
fn at_asks_the_inventory_as_it_was() {
    let fleet = Fleet::new();
    let masters = [fleet.master("m1", json!({}))];
    assert_the_past_is_kept(&fleet, &masters);
    let at = |time| masters[0].run(&["resource.query", "SELECT count(*) FROM vm", time]);
    at("at=2999-01-01").fails(2, "future");
    at("at=soon").fails(2, "soon");
    at("at=2001-01-01").fails(1, "history");
}
