//! The filters and functions that look at the host. Each calls an execution function, so it works
//! only where a template may call that function.

use brine_jinja::{Arguments, Caller, Dict, Result, Table, Value};

pub(super) const FILTERS: Table = &[
    ("dns_check", |arguments| arguments.call_host("dnsutil.check")),
    ("http_query", |arguments| arguments.call_host("http.query")),
    ("which", |arguments| {
        let (caller, [program]) = (arguments.caller(), arguments.bind(["exe"])?);
        if program.flag(false)? {
            caller.call("cmd.which", &[program.take()?])
        } else {
            Ok(().into())
        }
    }),
    ("get_uid", |arguments| {
        let (caller, [user]) = (arguments.caller(), arguments.bind(["user"])?);
        match user.or(()) {
            Value::None => caller.call("grains.get", &["uid".into()]),
            name => Ok(field(&caller.call("user.info", &[name])?, "uid")),
        }
    }),
    ("file_hashsum", |arguments| {
        let caller = arguments.caller();
        let [path, form, _] = arguments.bind(["path", "form", "chunk_size"])?;
        caller.call("file.get_hash", &[path.take()?, form.or("sha256")])
    }),
    ("is_empty", |arguments| {
        test_file(arguments, |caller, path| {
            Ok(field(&caller.call("file.stats", path)?, "size").as_i64() == Some(0))
        })
    }),
    ("is_bin_file", |arguments| test_file(arguments, is_binary)),
    ("is_text_file", |arguments| {
        test_file(arguments, |caller, path| Ok(!is_binary(caller, path)?))
    }),
    ("list_files", |arguments| {
        let (caller, directory) = (arguments.caller(), arguments.one()?);
        let mut all = caller.call("file.find", std::slice::from_ref(&directory))?.members()?;
        if !Value::list(all.clone()).contains(&directory)? {
            all.insert(0, directory);
        }
        Ok(Value::list(all))
    }),
];

/// `show_full_context`: the variables that are data, by name.
pub(super) fn variables(arguments: Arguments) -> Result {
    let (mut all, []) = (arguments.caller().variables(), arguments.bind([])?);
    all.retain(|(_, value)| !matches!(value, Value::Object(_)) && !value.is_undefined());
    all.sort_by(|a, b| a.0.cmp(&b.0));
    Dict::new(all.into_iter().map(|(name, value)| (name.into(), value)), false).map(Value::from)
}

fn field(map: &Value, name: &str) -> Value {
    map.as_dict().and_then(|map| map.get_str(name)).unwrap_or_default()
}

/// False unless the path is a regular file.
fn test_file(arguments: Arguments, test: fn(&Caller, &[Value]) -> Result<bool>) -> Result {
    let (caller, path) = (arguments.caller(), [arguments.one()?]);
    Ok((caller.call("file.file_exists", &path)?.is_true()? && test(&caller, &path)?).into())
}

fn is_binary(caller: &Caller, path: &[Value]) -> Result<bool> {
    caller.call("file.is_binary", path)?.is_true()
}
