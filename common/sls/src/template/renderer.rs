//! `slsutil.renderer`, which renders a file or a text inside another render.
//!
//! The inner template has the outer one's functions, so it can do nothing that the outer one
//! cannot.

use brine_jinja::{Argument, Arguments, Caller, Dict, Error, Result, Value, fail};

use super::convert::{self, Order};
use super::filters::load;
use super::{Scope, Templates};
use crate::pipeline::stages;

const PARAMETERS: [&str; 3] = ["path", "string", "default_renderer"];

pub(super) fn render(templates: &Templates, mut scope: Scope, mut arguments: Arguments) -> Result {
    let caller = arguments.caller();
    let variables =
        Vec::from_iter(arguments.named.extract_if(.., |it| !PARAMETERS.contains(&&*it.0)));
    let [path, string, default] = arguments.bind(PARAMETERS)?;
    let environment =
        variables.iter().find(|(name, _)| &**name == "saltenv").map(|it| it.1.clone());
    let (label, mut text) = match (path.flag(false)?, string.flag(false)?) {
        (true, false) => (path.text()?, read(&caller, &path, environment)?),
        (false, true) => ("string", string.text()?.to_owned()),
        _ => fail!("give either `path` or `string`"),
    };
    scope.set("saltenv", &"base".into());
    scope.set("sls", &"".into());
    for (name, value) in variables {
        match (&*name, value.as_dict()) {
            ("context", Some(context)) => {
                for (name, value) in context.iter() {
                    scope.set_value(&name.text()?, value);
                }
            }
            _ => scope.set_value(&name, value),
        }
    }
    let source = text.clone();
    let (shebang_bytes, names) = stages(&source, default.text_or("jinja|yaml")?);
    if names == ["py"] {
        let data =
            scope.run_python(label, &source).map_err(|why| Error::new(format!("{why:#}")))?;
        return convert::from_data_metered(&data, Order::Insertion);
    }
    let (has_jinja, format) = match names[..] {
        ["jinja"] => (true, None),
        ["jinja", format @ ("yaml" | "json")] => (true, Some(format)),
        [format @ ("yaml" | "json")] => (false, Some(format)),
        _ => fail!("the renderers here must be jinja, yaml or json, jinja and one of those, or py"),
    };
    if has_jinja {
        let name = label.rsplit('/').next().unwrap_or_default();
        text = templates.render_text(name, &text, &scope).map_err(|error| {
            // Only the innermost place is kept, or a recursion would list every level.
            let is_located = error.problem.starts_with("in <");
            let place =
                if is_located { String::new() } else { format!("in {}: ", error.location()) };
            Error::new(place + &error.problem)
        })?;
    }
    let Some(format) = format else { return Ok(text.into()) };
    let body = text.get(shebang_bytes..).unwrap_or_default();
    let data = if body.trim().is_empty() { ().into() } else { load::parse_data(format, body)? };
    let order = if format == "yaml" { Order::Insertion } else { Order::Sorted };
    match convert::from_data_metered(&data, order)? {
        Value::None => Ok(Dict::default().into()),
        value => Ok(value),
    }
}

fn read(caller: &Caller, path: &Argument, environment: Option<Value>) -> Result<String> {
    let path = path.text()?;
    let found = match path.strip_prefix("file://").unwrap_or(path) {
        url if url.starts_with("salt://") => {
            let arguments = Vec::from_iter([url.into()].into_iter().chain(environment));
            caller.call("cp.get_file_str", &arguments)?
        }
        local if local.starts_with('/') => caller.call("file.read", &[local.into()])?,
        _ => fail!("`path` must be a salt:// URL or an absolute path"),
    };
    let Some(text) = found.as_str() else { fail!("there is no file at `path`") };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}
