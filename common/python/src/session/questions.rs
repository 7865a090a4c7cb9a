//! Answers what a worker asks during a request.

use anyhow::{Result, bail};
use brine_runtime::yaml;
use brine_wire::Call;
use brine_wire::value::{Value, from_value, json};

use super::{Host, Session};
use crate::code::Code;
use crate::function::Kind;

pub(crate) fn answer(host: &dyn Host, nested: &Session, mut question: Value) -> Result<Value> {
    let mut take = |field: &str| question.get_mut(field).map(Value::take).unwrap_or_default();
    let [topic, name, text] = ["question", "name", "text"].map(&mut take);
    let [topic, name, text] = [&topic, &name, &text].map(|it| it.as_str().unwrap_or_default());
    let kind = from_value::<Kind>(take("kind"));
    Ok(match topic {
        "call" => {
            let call = call(name, take("args"), take("kwargs"));
            let returned = host.call(nested, kind?, &call)?;
            vec![returned.value, returned.retcode.into()].into()
        }
        "call_state" => {
            let call = call(name, take("args"), take("kwargs"));
            host.call_state(nested, &call, take("test") == true)?
        }
        "route" => route(host, nested.code(), kind?, name),
        "paths" => nested.code().paths(kind?, None).into(),
        "builtin_names" => host.builtin_names(kind?).into(),
        "grains" => host.grains()?.into(),
        "pillar" => host.pillar()?.into(),
        "opts" => host.opts()?.into(),
        "variable" => host.variable(name).into(),
        "load_yaml" => match yaml::load(text) {
            Ok(value) => vec![value, Value::Null].into(),
            Err(error) => vec![Value::Null, error.to_string().into()].into(),
        },
        "request" => host.request(nested, name, take("argument"))?,
        other => bail!("the worker asked for {other:?}, which is unknown"),
    })
}

/// What the worker needs to resolve a name.
pub(crate) fn route(host: &dyn Host, code: &Code, kind: Kind, name: &str) -> Value {
    let is_builtin = host.has_builtin(kind, name);
    json!({
        "paths": code.candidates(kind, name, is_builtin),
        "is_builtin": is_builtin,
        "is_disabled": host.is_disabled(kind, name),
    })
}

pub(crate) fn environment(host: &dyn Host) -> Value {
    let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
    host.environment().into_iter().map(|(name, value)| (text(name), value.map(text))).collect()
}

fn call(name: &str, args: Value, kwargs: Value) -> Call {
    let mut call = Call { function: name.to_owned(), ..Call::default() };
    if let (Value::Array(args), Value::Object(kwargs)) = (args, kwargs) {
        call.args.extend(args.into_iter().map(Into::into));
        call.kwargs.extend(kwargs.into_iter().map(|(name, value)| (name.into(), value.into())));
    }
    call
}
