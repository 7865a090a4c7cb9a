//! Sources as tools write them, seen through `resource.preview`.

mod documents;
mod workbooks;

use std::fs;
use std::path::PathBuf;

use brine_harness::{Fleet, Outcome, program, repo_path};
use serde_json::{Map, Value, json};

fn sample(name: &str) -> PathBuf {
    repo_path("tests/e2e/samples").join(name)
}

/// A minion's configuration directory. Its master does not exist.
struct Host(Fleet);

impl Host {
    fn new() -> Self {
        Self(Fleet::new())
    }

    /// Previews a type whose source has these YAML lines.
    fn run(&self, source: &str, arguments: &[&str]) -> Outcome {
        let (dir, master) = (self.0.dir(), self.0.free_address());
        let (root, source) = (dir.join("root"), source.replace('\n', "\n    "));
        let settings = format!(
            "id: edge\nmaster: {master}\nroot_dir: {root:?}\nresource_sources:\n  vm:\n    {source}\n"
        );
        self.0.write("minion", settings);
        let mut command = std::process::Command::new(program("brine-call"));
        command.arg("-c").arg(dir).args(["resource.preview", "vm"]).args(arguments);
        Outcome::of(command.env("SECRET", "hunter2"))
    }

    /// The grains by id.
    #[track_caller]
    fn read(&self, source: &str) -> Value {
        let mut records = Map::new();
        for line in self.run(source, &["format=jsonl"]).ok().stdout.lines() {
            let mut row: Value = serde_json::from_str(line).unwrap();
            let id = row["grains"].as_object_mut().unwrap().shift_remove("resource_id").unwrap();
            records.insert(id.as_str().unwrap().to_owned(), row["grains"].take());
        }
        records.into()
    }

    #[track_caller]
    fn ids(&self, source: &str) -> Vec<String> {
        self.read(source).as_object().unwrap().keys().cloned().collect()
    }

    /// Returns the error, which must contain `why` and no secret.
    #[track_caller]
    fn refuse(&self, source: &str, why: &str) -> String {
        let outcome = self.run(source, &[]).fails(1, why);
        assert!(!outcome.stdout.contains("hunter2"), "{outcome:?}");
        outcome.stdout
    }

    /// Adds the lines that the error suggests, and returns that source.
    #[track_caller]
    fn follow_advice(&self, source: &str) -> String {
        let error = self.refuse(source, "`");
        let lines = error.split('`').skip(1).step_by(2);
        Vec::from_iter([source].into_iter().chain(lines)).join("\n")
    }
}

#[test]
fn the_recipes_in_the_manual_register_what_their_tools_print() {
    let fleet = Fleet::new();
    let page = fs::read_to_string(repo_path("docs/guide/sources.md")).unwrap();
    let recipes = page.split("\n## ").find(|section| section.starts_with("Recipes")).unwrap();
    let mut sources = Map::new();
    for (rtype, file) in
        [("vm", "ec2"), ("pod", "pods"), ("terraform", "terraform"), ("host", "ansible")]
    {
        let mut blocks = recipes.split("```").filter_map(|block| block.strip_prefix("yaml"));
        let block = blocks.find(|block| block.contains(&format!("\n  {rtype}:\n"))).unwrap();
        let recipe = json!(brine_runtime::yaml::load(block).unwrap());
        let mut source = recipe["resource_sources"][rtype].clone();
        source["command"] = json!(["cat", sample(&format!("{file}.json"))]);
        sources.insert(rtype.into(), source);
    }
    let sheet = json!({"file": sample("assets.xlsx"), "sheet": "Servers", "id_field": "name"});
    sources.insert("asset".into(), sheet);
    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion("edge", &[&master], json!({"resource_sources": sources}));
    master.wait_for_count(json!({"asset": 3, "host": 3, "pod": 2, "terraform": 3, "vm": 2}));

    let grains = |rtype, id| master.answer(&["resource.show_grains", rtype, id]);
    assert_eq!(grains("vm", "i-0b")["State"]["Name"], "stopped");
    assert_eq!(grains("pod", "blog/web")["status"]["phase"], "Pending");
    let database = grains("terraform", r#"module.db.aws_db_instance.main["eu"]"#);
    assert_eq!(database["attributes"], json!({"id": "db-1"}));
    assert_eq!(grains("terraform", "aws_instance.web[0]")["attributes"]["id"], "i-0a");
    assert_eq!(grains("host", "bare")["groups"], json!(["all", "ungrouped"]));
    assert_eq!(
        grains("host", "web1"),
        json!({"port": 80, "note": "{{ x }}", "groups": ["all", "prod", "web"], "resource_id": "web1"})
    );
}

#[test]
fn a_preview_shows_the_first_records_and_checks_them_all() {
    let host = Host::new();
    let rows = String::from_iter((0..20).map(|n| format!("vm{n},={n}\n")));
    host.0.write("vms.csv", format!("id,note\n{rows}"));
    let print = |arguments| host.run("file: vms.csv", arguments).ok();
    assert_eq!(print(&["limit=1", "format=table"]).stdout, "id   note\nvm0  =0\n");
    assert_eq!(print(&["limit=1", "format=csv"]).stdout, "id,note\nvm0,'=0\n");
    let returned = print(&["--out=json"]).json();
    let grains = json!({"note": "=9", "resource_id": "vm9"});
    let last = json!({"id": "vm9", "type": "vm", "minion": "edge", "grains": grains});
    assert_eq!(returned["local"].as_array().unwrap().last(), Some(&last));
    assert_eq!(host.ids("file: vms.csv\nper_host: true\nid_field: [note, ID]")[0], "edge/=0/vm0");
    assert!(!host.0.dir().join("root").exists());

    host.0.write("vms.csv", format!("id,note\n{rows}vm3,x\n"));
    host.refuse(
        "file: vms.csv",
        r#"vms.csv: the id "vm3" is given twice, at line 5 and at line 22"#,
    );
}

#[test]
fn text_in_another_encoding_is_read_once_that_is_named() {
    let host = Host::new();
    host.0.write("a.csv", b"id;city\r\na;Z\xfcrich \x80\r\n");
    assert_eq!(host.read(&host.follow_advice("file: a.csv")), json!({"a": {"city": "Zürich €"}}));
    host.0.write("a.csv", b"id,city\na,\x93\x8c\x8b\x9e\n");
    assert_eq!(host.read("file: a.csv\nencoding: Shift_JIS"), json!({"a": {"city": "東京"}}));
    host.0.write("a.csv", b"id,city\na,\x93\n");
    host.refuse("file: a.csv\nencoding: Shift_JIS", "line 2: the text is not valid Shift_JIS");
    host.0.write("a.csv", "\u{feff}id,city\na,Zürich\n");
    assert_eq!(host.read("file: a.csv\nencoding: latin-1"), json!({"a": {"city": "Zürich"}}));
}
