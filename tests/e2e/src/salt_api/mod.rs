//! salt-api's routes, and the server that carries them.

mod browsers;
mod pepper;
mod routes;
mod server;

use brine_harness::{Fleet, Master};
use serde_json::{Value, json};

/// A master with the users `admin` and `junior`, who may run `test.*` on `web*`.
fn master(fleet: &Fleet, settings: Value) -> Master {
    let users = json!({
        "admin": [".*", "@runner", "@wheel", "@jobs"],
        "junior": [{"web*": ["test.*"]}, "@jobs"],
    });
    fleet.api_master("m1", users, settings)
}

fn local(target: &str, function: &str) -> Value {
    json!({"client": "local", "tgt": target, "fun": function})
}
