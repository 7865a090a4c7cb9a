//! This host's own resources, from the `builtin` sources.

use anyhow::Result;
use brine_harness::{Master, Minion};
use serde_json::{Map, Value, json};

use crate::inventory;
use crate::screen::show;

const TYPES: [&str; 4] = ["package", "service", "port", "user"];

const QUERY: &str = "SELECT source, count(*) AS packages FROM package \
    GROUP BY source ORDER BY packages DESC LIMIT 3";

pub(crate) fn settings() -> Value {
    let sources = TYPES.map(|rtype| (rtype.to_owned(), json!({"builtin": format!("{rtype}s")})));
    json!({"resource_sources": Map::from_iter(sources)})
}

/// Shows what the minion has registered, and returns whether that includes packages.
pub(crate) fn present(minion: &Minion, masters: &[&Master]) -> Result<bool> {
    println!("Each is one line of settings, such as `package: {{builtin: packages}}`.");
    let [has_packages, ..] = TYPES.map(|rtype| {
        println!("\n{rtype}:");
        let followed = inventory::follow(masters, minion.id(), rtype, || ());
        followed.inspect_err(|error| println!("The tour goes on without them: {error:#}")).is_ok()
    });
    if has_packages {
        show(masters[1], "brine-run", &["resource.list", "tgt=T@package", "fields=name,version"])?;
        println!("\nEach type is a table. Which sources were the most packages built from?");
        show(masters[2], "brine-run", &["resource.query", QUERY])?;
    }
    Ok(has_packages)
}
