//! The routes keep to their OpenAPI description, as schemathesis judges it.

use std::process::Command;

use brine_harness::{Outcome, program, require};

use super::*;

/// No schema can describe a well-formed target, statement or cursor, so 422 is a right answer to
/// valid data. 400 is not.
const SETTINGS: &str = r#"
[checks.positive_data_acceptance]
expected-statuses = ["2xx", "403", "404", "422"]
"#;

#[test]
fn schemathesis_finds_nothing_with_all_its_checks() {
    let schemathesis =
        program("brine").parent().unwrap().with_file_name("api-clients/bin/schemathesis");
    require!(schemathesis.exists(), "schemathesis, which tests/install-api-clients installs");
    let fleet = Fleet::new();
    // Whatever is generated, these rules let it change nothing.
    let runners = json!({"@runner": ["doc.runner", "manage.up", "jobs.list_jobs"]});
    let users = json!({"tester": ["test.ping", "test.arg", runners]});
    let master = fleet.api_master("m1", users, json!({}));
    let _minion =
        fleet.minion("web1", &[&master], from_file(&fleet.write("vms.jsonl", vms(0..3, "red"))));
    master.wait_for_count(json!({"vm": 3}));
    let api = Api::of(&master).login("tester");

    let mut run = Command::new(schemathesis);
    run.current_dir(fleet.dir()).env("NO_PROXY", "*").arg("--config-file");
    run.arg(fleet.write("schemathesis.toml", SETTINGS))
        .arg("run")
        .arg(api.url() + "/v1/openapi.json");
    run.args(["--header", &format!("Authorization: Bearer {}", api.token())]);
    run.args(["--header", &format!("X-Auth-Token: {}", api.token())]);
    run.args(["--checks=all", "--seed=22", "--max-examples=10", "--generation-database=none"]);
    // These two never end.
    run.arg("--exclude-path-regex=^/v1/(events|changes)/stream$");
    let Outcome { code, stdout, stderr } = Outcome::of(&mut run);
    assert!(code == 0 && stdout.contains("Tested: 24"), "{stdout}{stderr}");
}
