//! Builds a rule's SQL statement so that what `{{ }}` prints in it is only ever one value. An event
//! could otherwise rewrite the query, and with it the reaction's targets.

use anyhow::{Result, bail};
use brine_sls::render::Guarded;
use brine_wire::value::Value;

/// The name of a runner's first parameter, if the reaction's `body` makes it a statement.
pub(super) fn parameter(runner: &str, body: &Value) -> Option<&'static str> {
    if runner == "resource.query" { Some("sql") } else { has_query_type(body).then_some("tgt") }
}

/// Whether `tgt_type` is `query`, in any of the ways that a reaction can write an argument.
fn has_query_type(part: &Value) -> bool {
    match part {
        Value::Array(members) => members.iter().any(has_query_type),
        Value::Object(entries) => entries.iter().any(|(name, value)| match name.as_str() {
            "tgt_type" => value.as_str() == Some("query"),
            "arg" => value.as_array().is_some_and(|words| {
                let words = Vec::from_iter(words.iter().filter_map(Value::as_str));
                // A custom runner may mean something else by a bare `query`.
                let is_select =
                    words.first().is_some_and(|it| it.to_uppercase().contains("SELECT"));
                words.contains(&"tgt_type=query") || (is_select && words.contains(&"query"))
            }),
            _ => has_query_type(value),
        }),
        _ => false,
    }
}

/// Substitutes the prints in a part of the file that is a statement. A print that is the whole
/// statement stays as it is.
pub(super) fn fill(file: &Guarded, part: &Value) -> Result<Value> {
    let Some(text) = part.as_str() else { return file.value(part) };
    let pieces = file.split(text)?;
    if let [("", false), (whole, true), ("", false)] = pieces[..] {
        return Ok(whole.into());
    }
    let (mut statement, mut closer) = (String::new(), None);
    for (piece, is_printed) in pieces {
        match closer {
            _ if !is_printed => {
                closer = open_at_end(piece, closer);
                statement += piece;
            }
            Some("'") => statement += &piece.replace('\'', "''"),
            Some(_) => bail!("`{{{{ }}}}` cannot be in a quoted name or a comment of a query"),
            None if is_number(piece) => statement += &format!("({piece})"),
            None => statement += &format!(" '{}' ", piece.replace('\'', "''")),
        }
    }
    Ok(statement.into())
}

/// Whether SQL reads the text as the number that prints as it. `007` and `1.10` stay text.
fn is_number(text: &str) -> bool {
    text.parse::<i64>().is_ok_and(|number| number.to_string() == text)
        || text
            .parse::<f64>()
            .is_ok_and(|number| number.is_finite() && format!("{number:?}") == text)
}

/// Returns what closes the string, quoted name or comment that is open at the end of `sql`, given
/// what closes the one that is open at its start.
fn open_at_end(mut sql: &str, mut closer: Option<&'static str>) -> Option<&'static str> {
    const PAIRS: [(&str, &str); 6] =
        [("'", "'"), ("\"", "\""), ("`", "`"), ("[", "]"), ("--", "\n"), ("/*", "*/")];
    loop {
        if let Some(closer) = closer {
            let Some((_, rest)) = sql.split_once(closer) else { return Some(closer) };
            sql = rest;
        }
        let openers =
            PAIRS.iter().filter_map(|&(open, close)| Some((sql.find(open)?, open, close)));
        let (at, open, close) = openers.min()?;
        (sql, closer) = (&sql[at + open.len()..], Some(close));
    }
}
