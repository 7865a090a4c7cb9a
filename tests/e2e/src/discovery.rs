//! Resource sources, and when a minion reads them.

mod builtin;
mod unfinished;
mod url;

use std::fs;

use brine_harness::Fleet;
use serde_json::{Map, json};

use crate::inventories::{colours, from_file, script, vms, wait_for_colours, wait_for_window};

#[test]
fn a_file_a_command_and_dummies_are_registered_at_the_start() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let file = fleet.write("vms.json", r#"[{"Name": "a", "cpu": {"cores": 2}, "resource_id": 9}]"#);
    let mut packages = script(&fleet, r#"echo '{"id": "bash", "version": "5.2"}'"#);
    packages["per_host"] = true.into();
    let sources = json!({"vm": {"file": file, "id_field": "name"}, "package": packages});
    let settings =
        json!({"resource_types": ["vm", "package", "dummy"], "resource_sources": sources});
    let _minion = fleet.minion("edge", &[&master], settings);
    master.wait_for_count(json!({"dummy": 3, "package": 1, "vm": 1}));

    let grains = |rtype, id| master.answer(&["resource.show_grains", rtype, id]);
    assert_eq!(grains("vm", "a"), json!({"cpu": {"cores": 2}, "resource_id": "a"}));
    assert_eq!(grains("vm", "b"), json!(null));
    assert_eq!(
        grains("package", "edge/bash"),
        json!({"id": "bash", "version": "5.2", "resource_id": "edge/bash"})
    );
    assert_eq!(
        grains("dummy", "dummy-0000003"),
        json!({
            "dummy_grain_1": "one", "dummy_grain_2": "two", "dummy_grain_3": "three",
            "resource_id": "dummy-0000003",
        })
    );
    let listed = master.answer(&["resource.list_grains"]);
    assert_eq!(listed.as_object().unwrap().len(), 5);
    assert_eq!(listed["vm:a"], json!({"grain_keys": ["cpu", "resource_id"], "grain_count": 2}));
}

#[test]
fn a_command_is_sent_as_it_is_read_and_the_minion_answers_jobs_meanwhile() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    fleet.write("first", vms(0..1000, "red"));
    fleet.write("rest", vms(1000..1500, "red"));
    let source = script(&fleet, "cat first; await go; cat rest");
    let settings = json!({"resource_sources": {"vm": source}, "resource_register_chunk_size": 100});
    let _minion = fleet.minion("edge", &[&master], settings);

    assert!(wait_for_window(&master, "edge", "vm", 900)["chunks"].as_u64() >= Some(9));
    assert_eq!(master.job(&["*", "test.ping"]), json!({"edge": true}));
    fleet.write("go", "");
    master.wait_for_count(json!({"vm": 1500}));
}

#[test]
fn a_refresh_returns_once_the_new_inventory_is_visible() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    fleet.write("vms", vms(0..1, "red"));
    let sources = json!({"resource_sources": {"vm": script(&fleet, "cat vms")}});
    let mut minion = fleet.minion("edge", &[&master], sources);
    for count in 2..6 {
        fleet.write("vms", vms(0..count, "blue"));
        master.answer(&["resource.refresh", "minion=edge"]);
        assert_eq!(colours(&master), json!({"blue": count}));
    }

    master.run(&["resource.refresh", "edge", "type=disk"]).fails(1, "no resources of type disk");
    master.run(&["resource.refresh", "minion=other"]).fails(1, "no minion other is accepted");
    minion.stop();
    master.run(&["resource.refresh", "minion=edge"]).fails(1, "minion edge");
}

#[test]
fn a_file_is_read_again_when_it_appears_is_replaced_or_is_written_in_place() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let file = fleet.dir().join("vms.jsonl");
    let minion = fleet.minion("edge", &[&master], from_file(&file));
    minion.wait_for_log("does not exist");
    for colour in ["red", "tan"] {
        fleet.write("vms.jsonl", vms(0..2, colour));
        wait_for_colours(&master, json!({colour: 2}));
    }
    fs::write(&file, vms(0..2, "sky")).unwrap();
    wait_for_colours(&master, json!({"sky": 2}));
}

#[test]
fn a_source_is_read_again_at_its_interval() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    fleet.write("vms", vms(0..1, "red"));
    let mut source = script(&fleet, "cat vms");
    source["refresh_interval"] = 0.2.into();
    let _minion = fleet.minion("edge", &[&master], json!({"resource_sources": {"vm": source}}));
    master.wait_for_count(json!({"vm": 1}));
    for count in [3, 2] {
        fleet.write("vms", vms(0..count, "red"));
        master.wait_for_count(json!({"vm": count}));
    }
}

#[test]
fn files_as_editors_save_them_parse_the_same_as_clean_ones() {
    let csv = "id,site,rack\n7,Zürich,01\n12,Oslo,2\n";
    let jsonl = "{\"id\": 7, \"site\": \"Zürich\", \"rack\": \"01\"}\n\
                 {\"id\": \"12\", \"site\": \"Oslo\", \"rack\": \"2\"}\n";
    let mut files: Vec<(_, Vec<u8>)> = vec![
        ("semicolons.csv".to_owned(), csv.replace(',', ";").into()),
        ("tabs.csv".into(), csv.replace(',', "\t").into()),
        ("title.csv".into(), format!("Machines, as of May\n\n{csv}").into()),
        ("spaces.csv".into(), csv.replace("id,site,rack", " ID , site ,rack ").into()),
        ("empty-cells.csv".into(), csv.replace("01\n", "01\n,,\n").into()),
    ];
    for (kind, clean) in [("csv", csv), ("jsonl", jsonl)] {
        let marked = format!("\u{feff}{clean}");
        let forms = [
            ("clean", clean.into()),
            ("bom", marked.clone().into()),
            ("utf16le", marked.encode_utf16().flat_map(u16::to_le_bytes).collect()),
            ("utf16be", marked.encode_utf16().flat_map(u16::to_be_bytes).collect()),
            ("crlf", clean.replace('\n', "\r\n").into()),
            ("unended", clean.trim_end().into()),
            ("blanks", clean.replace('\n', "\n\n").into()),
        ];
        files.extend(forms.map(|(form, bytes)| (format!("{form}.{kind}"), bytes)));
    }
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let source =
        |(name, bytes): &(String, _)| (name.clone(), json!({"file": fleet.write(name, bytes)}));
    let sources = Map::from_iter(files.iter().map(source));
    let _minion = fleet.minion("edge", &[&master], json!({"resource_sources": sources}));
    master.answer(&["resource.refresh", "edge"]);

    for (name, _) in &files {
        let target = format!("tgt=T@{name}");
        assert_eq!(
            master
                .run(&["resource.list", &target, "fields=site,rack", "format=csv"])
                .ok()
                .stdout
                .lines()
                .skip(1)
                .collect::<Vec<_>>(),
            [format!("12,{name},edge,Oslo,2"), format!("7,{name},edge,Zürich,01")]
        );
    }
}

#[test]
fn line_ends_in_a_quoted_cell_stay_as_they_are() {
    let notes = json!({"a": "x\r\ny", "b": "x\ny", "c": "x\ry\r", "d": "\r\r\n\n"});
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let mut sources = Map::new();
    for (rtype, end) in [("crlf", "\r\n"), ("lf", "\n"), ("cr", "\r")] {
        let rows = notes.as_object().unwrap().iter();
        let rows = rows.map(|(id, note)| format!("{id},\"{}\"{end}", note.as_str().unwrap()));
        let file = fleet.write(rtype, format!("id,note{end}{}", String::from_iter(rows)));
        sources.insert(rtype.into(), json!({"file": file}));
    }
    let _minion = fleet.minion("edge", &[&master], json!({"resource_sources": sources}));
    master.wait_for_count(json!({"crlf": 4, "lf": 4, "cr": 4}));
    for rtype in sources.keys() {
        for (id, note) in notes.as_object().unwrap() {
            assert_eq!(
                master.answer(&["resource.show_grains", rtype, id])["note"],
                *note,
                "{rtype}"
            );
        }
    }
}
