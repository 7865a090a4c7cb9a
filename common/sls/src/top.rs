//! Parses what the top files of states and of pillar have in common: a map of environments, each
//! with a map of targets.
//!
//! The callers read the lines under a target and combine the files of several environments, because
//! Salt's rules for both differ between states and pillar.

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::python;
use brine_wire::value::{Key, Value};

/// The matcher of a target that has no `match` line.
pub const DEFAULT_MATCHER: &str = "compound";

/// The part of a top file under one environment.
pub struct Section<'a> {
    pub environment: &'a str,
    /// Each target with its lines, in order.
    pub targets: Vec<(&'a Key, &'a Value)>,
}

/// The sections of a rendered top file, in order. Each is checked only when it is reached, so that a
/// caller that checks their targets reports the first error in the file.
pub fn sections(top: &Value) -> Result<impl Iterator<Item = Result<Section<'_>>>> {
    let environments = match top {
        Value::Null => None,
        _ => Some(top.as_object().context("expected a map of environments")?),
    };
    Ok(environments.into_iter().flatten().map(|(name, targets)| section(name, targets)))
}

fn section<'a>(environment: &'a str, targets: &'a Value) -> Result<Section<'a>> {
    ensure!(environment != "include", "`include` is not supported in a top file; use Jinja's");
    let targets = match targets {
        Value::Null => Vec::new(),
        Value::Object(targets) => targets.iter().collect(),
        _ => bail!("expected a map of targets under `{environment}`"),
    };
    Ok(Section { environment, targets })
}

/// The SLS name or glob in a line. YAML reads a name such as `2024` as a number.
pub fn sls_name(line: &Value) -> Result<String> {
    ensure!(line.is_string() || line.is_number(), "expected the name of an SLS");
    Ok(python::text(line))
}
