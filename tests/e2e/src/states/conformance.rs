//! Checks states against results recorded from Salt.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use brine_harness::{Site, require, write_tree};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Uid;
use serde_json::{Map, Value, json};

const CASES: &str = include_str!("../../../conformance/states/cases.jsonl");
const FIELD_CASES: &str = include_str!("../../../conformance/field/cases.jsonl");

fn texts(files: &Value) -> Vec<(&str, &str)> {
    files
        .as_object()
        .unwrap()
        .iter()
        .map(|(path, text)| (path.as_str(), text.as_str().unwrap()))
        .collect()
}

fn read_tree(root: &Path, dir: &Path, tree: &mut Map<String, Value>) {
    for entry in fs::read_dir(dir).unwrap() {
        let path = entry.unwrap().path();
        let about = path.symlink_metadata().unwrap();
        let mode = format!("{:04o}", about.permissions().mode() & 0o7777);
        let seen = if about.is_symlink() {
            json!({"link": fs::read_link(&path).unwrap()})
        } else if about.is_dir() {
            read_tree(root, &path, tree);
            json!({"dir": true, "mode": mode})
        } else {
            json!({"text": fs::read_to_string(&path).unwrap(), "mode": mode})
        };
        tree.insert(path.strip_prefix(root).unwrap().to_str().unwrap().into(), seen);
    }
}

/// Runs the case, and returns the result in the form of its `expect` field.
fn observe(site: &mut Site, case: &Value) -> Value {
    site.minion.configure(json!({"grains": case["grains"]}));
    site.minion.configure(case.get("config").cloned().unwrap_or(json!({})));
    site.set_pillar(&case["pillar"]);
    site.set_files(&texts(&case["files"]));
    write_tree(&site.root, texts(&case["before"]));
    let tree = || {
        let mut tree = Map::new();
        read_tree(&site.root, &site.root, &mut tree);
        tree
    };
    let before = tree();
    let words = case["argv"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
    let applied = site.run(&Vec::from_iter(words));
    if applied.outcome.json()["local"].is_array() {
        return json!({"error": applied.outcome.code != 0 && tree() == before});
    }
    let results = applied.results.iter().map(|result| {
        let tag = Vec::from_iter(result["tag"].as_str().unwrap().split("_|-"));
        json!({
            "id": tag[1], "fun": format!("{}.{}", tag[0], tag[3]), "name": tag[2],
            "result": result["result"], "changed": result["changes"] != json!({}),
        })
    });
    let seen = json!({"results": Vec::from_iter(results), "tree": tree()});
    serde_json::from_str(&seen.to_string().replace(site.root.to_str().unwrap(), "@ROOT@")).unwrap()
}

fn run_cases(mut site: Site) {
    umask(Mode::from_bits_truncate(0o022));
    let mut wrong = Vec::new();
    let cases = CASES.lines().chain(FIELD_CASES.lines());
    let cases = cases.map(|line| serde_json::from_str::<Value>(line).unwrap());
    let cases = Vec::from_iter(cases.filter(|case| case["argv"].is_array()));
    assert_eq!(cases.len(), 87 + 95);
    for case in cases {
        let name = case["name"].as_str().unwrap();
        if name.ends_with("-as-root") && !Uid::effective().is_root() {
            continue;
        }
        // A case's settings are a masterless minion's, and must not reach the later cases.
        let seen = match case.get("config") {
            Some(_) => observe(&mut Site::masterless(), &case),
            None => observe(&mut site, &case),
        };
        if seen != case["expect"] {
            wrong.push(format!("{name}:\n  expected {}\n  got      {seen}", case["expect"]));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    require!(Uid::effective().is_root(), "root, for the cases whose names end with -as-root");
}

#[test]
fn a_masterless_minion_gives_salts_answers() {
    run_cases(Site::masterless());
}

#[test]
fn a_minion_gives_salts_answers_through_a_master() {
    run_cases(Site::with_master());
}
