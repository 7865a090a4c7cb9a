//! Salt's filters for shell words and paths.

use brine_jinja::{Arguments, Result, Table, Value, note_difference};

pub(super) const FILTERS: Table = &[
    ("path_join", path_join),
    ("quote", |arguments| {
        let value = arguments.one()?;
        let is_number = matches!(value, Value::Int(_) | Value::Float(_));
        let text = if is_number || value.is_true()? { value.text()? } else { "".into() };
        if !text.is_empty() && value.as_str().is_none() {
            note_difference(
                "`quote` of something other than text, which Salt refuses or, for 0, drops",
            );
        }
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_@%+=:,./-".contains(c);
        match !text.is_empty() && text.chars().all(is_plain) {
            true => Ok(if value.as_str().is_some() { value } else { text.into() }),
            false => {
                if matches!(value, Value::Markup(_)) {
                    note_difference(
                        "`quote` of markup, such as `json` returns, where Salt writes HTML entities",
                    );
                }
                Ok(format!("'{}'", text.replace('\'', r#"'"'"'"#)).into())
            }
        }
    }),
];

/// Unlike `os.path.join`, a later part that begins with `/` does not reset the path.
fn path_join(mut arguments: Arguments) -> Result {
    arguments.remove_named("use_posixpath");
    let parts = arguments
        .only_positional()?
        .into_iter()
        .map(|part| Ok(normal_path(&part.defined()?.text()?)));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let Some((first, rest)) = parts.split_first() else { return Ok("".into()) };
    let join = |path: String, part: &String| {
        let slash = if path.ends_with('/') { "" } else { "/" };
        path + slash + part.trim_start_matches('/')
    };
    Ok(normal_path(&rest.iter().fold(first.clone(), join)).into())
}

/// `os.path.normpath`
pub(in crate::template) fn normal_path(path: &str) -> String {
    let slashes = path.len() - path.trim_start_matches('/').len();
    let (root, mut names) = (&path[..if slashes == 2 { 2 } else { slashes.min(1) }], Vec::new());
    for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
        match (name, names.last()) {
            ("..", None) if !root.is_empty() => {}
            ("..", Some(&last)) if last != ".." => _ = names.pop(),
            _ => names.push(name),
        }
    }
    if root.is_empty() && names.is_empty() {
        ".".into()
    } else {
        root.to_owned() + &names.join("/")
    }
}
