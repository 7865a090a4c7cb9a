//! `resource.preview`

use anyhow::{Result, anyhow};
use brine_runtime::table::{self, Columns};
use brine_runtime::{python, spelling, terminal};
use brine_wire::Scope;
use brine_wire::value::{Map, Value, json};
use indexmap::IndexSet;
use serde::Deserialize;

use crate::exec::{Process, functions};
use crate::resources::ReadPurpose;
use crate::resources::inventory::preview;

/// With `format`, it returns text that `brine-call` prints as it is.
pub(crate) const PREVIEW: &str = "resource.preview";

const DEFAULT_LIMIT: usize = 10;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Layout {
    Table,
    Csv,
    Jsonl,
}

functions! {
    /// Reads the whole source of a type, registers nothing, and returns its first records: 10, or
    /// `limit`. With `format`, they are text, as `table`, `csv` or `jsonl`.
    "resource.preview"(ctx, r#type: String, limit: Option<usize>, format: Option<Layout>) {
        let settings = &ctx.call_ctx.settings;
        let sources = settings.sources.get();
        let (rtype, source) = sources.get_key_value(r#type.as_str()).ok_or_else(|| {
            let types = Vec::from_iter(sources.keys().map(|rtype| rtype.as_str()));
            let hint = match types.is_empty() {
                true => "give it one in resource_sources".to_owned(),
                false => spelling::suggestion(&r#type, &types),
            };
            anyhow!("the type {:?} has no source, or resource_types omits it; {hint}", r#type)
        })?;
        if let (Some(ssh), Process::OneShot { .. }) = (source.ssh(), &ctx.call_ctx.process) {
            ssh.set_purpose(ReadPurpose::Call);
        }
        let scope = Scope { minion: settings.id.clone(), rtype: rtype.clone() };
        let records = preview(source, &scope, &settings.raw.section()?, limit.unwrap_or(DEFAULT_LIMIT))?;
        render(&scope, &records, format)
    }
}

fn render(scope: &Scope, records: &[(String, Map)], layout: Option<Layout>) -> Result<Value> {
    let rows = records.iter().map(|(id, grains)| {
        json!({"id": id, "type": scope.rtype, "minion": scope.minion, "grains": grains})
    });
    let line = |row: Value| format!("{}\n", terminal::escape_json(&row.to_string()));
    Ok(match layout {
        None => rows.collect(),
        Some(Layout::Jsonl) => String::from_iter(rows.map(line)).into(),
        Some(Layout::Table) => Columns::default().write(&cells(scope, records)).into(),
        Some(Layout::Csv) => table::csv(&cells(scope, records))?.into(),
    })
}

/// A header and a row for each record, with a column for each grain.
fn cells(scope: &Scope, records: &[(String, Map)]) -> Vec<Vec<String>> {
    let keys = records.iter().flat_map(|(_, grains)| grains.keys().map(|key| key.as_str()));
    let keys: IndexSet<&str> = keys.filter(|&key| key != scope.rtype.id_grain()).collect();
    let header = ["id"].into_iter().chain(keys.iter().copied()).map(str::to_owned).collect();
    let rows = records.iter().map(|(id, grains)| {
        let cell = |key: &&str| grains.get(key).map(python::text).unwrap_or_default();
        [id.clone()].into_iter().chain(keys.iter().map(cell)).collect()
    });
    [header].into_iter().chain(rows).collect()
}
