//! This host's installed packages, as a `command` source.

use anyhow::Result;
use brine_harness::{Master, Minion};
use serde_json::{Value, json};

use crate::inventory;
use crate::screen::show;

/// Each package manager, with a script that prints one row per package. TSV cells stay text, so
/// version 1.10 does not become 1.1. The id distinguishes packages that can be installed side by
/// side.
const LISTERS: [(&str, &str); 4] = [
    (
        "dpkg-query",
        r#"rows=$(dpkg-query -W -f '${db:Status-Status} ${Package}.${Architecture}\t${Package}\t${Version}\t${Architecture}\n')
           printf '%s\n' "$rows" | sed -n 's/^installed //p'"#,
    ),
    ("rpm", r"rpm -qa --qf '%{NAME}-%{EVR}.%{ARCH}\t%{NAME}\t%{EVR}\t%{ARCH}\n'"),
    (
        "apk",
        r#"awk -v OFS='\t' '{ field[substr($0, 1, 1)] = substr($0, 3) }
           /^$/ { print field["P"], field["P"], field["V"], field["A"] }' /lib/apk/db/installed"#,
    ),
    (
        "pacman",
        r#"rows=$(LC_ALL=C pacman -Qi)
           printf '%s\n' "$rows" | awk -v OFS='\t' '/^Name / { name = $3 } /^Version / { version = $3 }
           /^Architecture / { print name, name, version, $3 }'"#,
    ),
];

/// The minion settings for the source. They are empty if the host has no known package manager.
pub(crate) fn settings() -> Value {
    let Some((_, script)) = lister() else { return json!({}) };
    let script = format!("printf 'id\\tname\\tversion\\tarch\\n'\n{script}");
    let source = json!({"command": ["sh", "-ec", script], "format": "tsv", "per_host": true});
    json!({"resource_sources": {"package": source}})
}

/// Shows the packages that the minion has registered, and returns whether there are any to show.
pub(crate) fn present(minion: &Minion, masters: &[&Master]) -> Result<bool> {
    let Some((program, _)) = lister() else {
        println!("This host has none of dpkg-query, rpm, apk and pacman, so this step is skipped.");
        return Ok(false);
    };
    println!("The source runs {program}. It is per_host, so each id starts with the minion's.");
    if let Err(error) = inventory::follow(masters, minion.id(), "package", || ()) {
        println!("The tour goes on without them: {error:#}");
        return Ok(false);
    }
    show(masters[1], "brine-run", &["resource.list", "tgt=T@package", "fields=name,version"])?;
    Ok(true)
}

fn lister() -> Option<(&'static str, &'static str)> {
    let path = std::env::var_os("PATH")?;
    let is_installed = |name| std::env::split_paths(&path).any(|dir| dir.join(name).is_file());
    LISTERS.into_iter().find(|(program, _)| is_installed(*program))
}
