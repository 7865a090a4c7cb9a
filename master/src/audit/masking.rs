//! Hides the secrets in arguments. A secret is known by its name, by its place in a function's
//! arguments, or by its place in a URL or a command line.

use brine_runtime::arguments::compound;
use brine_runtime::secrets::MASK;
use brine_runtime::url;
use brine_wire::value::Value;
use brine_wire::{Argument, Call};

/// A name is secret if it contains one of these.
const SECRET_PARTS: &str = "password passwd passphrase secret token credential authorization cookie \
    apikey api_key api-key access_key accesskey private_key privatekey priv_key privkey \
    encryption_key signing_key license_key bindpw chpass";

/// Or if one of its words is one of these.
const SECRET_WORDS: &str = "pass pw pwd psk auth";

/// The keywords that carry data of any kind, whose own names say nothing.
const OPAQUE_KEYWORDS: &str =
    "pillar stdin contents base64 env environ headers header_dict header_list";

/// For each function, the first positional argument that may be a secret.
const SECRET_POSITIONS: [(&str, usize); 22] = [
    ("archive.unzip", 7),
    ("cmd.script", 3),
    ("cp.recv", 0),
    ("cp.recv_piece", 2),
    ("environ.setenv", 0),
    ("file.append", 1),
    ("file.prepend", 1),
    ("file.write", 1),
    ("hashutil.github_signature", 1),
    ("hashutil.hmac_compute", 1),
    ("hashutil.hmac_signature", 1),
    ("htpasswd.useradd", 2),
    ("htpasswd.verify", 2),
    ("mongodb.user_create", 1),
    ("mysql.user_create", 2),
    ("mysql.user_exists", 2),
    ("postgres.user_create", 5),
    ("rabbitmq.add_user", 1),
    ("random.shadow_hash", 1),
    ("sdb.set", 1),
    ("shadow.gen_password", 0),
    ("vault.write_raw", 1),
];

/// The keywords that stand for those positional arguments, here or in a call that is passed on.
const VALUE_KEYWORDS: &str = "val value arg args m_args job_args files";

/// After this many secrets the rest of a text is hidden, which bounds the work.
const MAX_SECRETS: usize = 64;

/// The arguments in Salt's list form, without their secrets.
pub(crate) fn masked_arguments(call: &Call) -> Vec<Value> {
    masked_call(call).as_list()
}

pub(crate) fn masked_call(call: &Call) -> Call {
    if let Some(calls) = compound::split(call) {
        return compound::join(&Vec::from_iter(calls.iter().map(masked_call)));
    }
    // As in `environ.setval DB_PASSWORD x`.
    let sets = call.function.rsplit('.').next().is_some_and(|name| name.contains("set"));
    // The second case is a call that is passed on, as in `salt.cmd shadow.set_password root x`.
    let announces_secret = |argument: &Argument| {
        let word = argument.value.as_str().filter(|it| !it.contains(char::is_whitespace));
        word.is_some_and(|it| (sets && is_secret_name(it)) || takes_secrets(it))
    };
    let keywords = || call.kwargs.iter().map(|(_, argument)| argument);
    let first_secret = [
        first_secret(&call.function),
        call.args.iter().position(announces_secret).map(|index| index + 1),
        keywords().any(announces_secret).then_some(call.args.len()),
    ];
    let first_secret = first_secret.into_iter().flatten().min();
    let mask = |argument: &Argument, is_secret: bool| {
        Argument::from(if is_secret { hidden(&argument.value) } else { masked(&argument.value) })
    };
    let args = call.args.iter().enumerate();
    let args = args.map(|(index, it)| mask(it, first_secret.is_some_and(|first| index >= first)));
    let kwargs = call.kwargs.iter().map(|(name, argument)| {
        let is_value = first_secret.is_some() && is_among(VALUE_KEYWORDS, name);
        (name.clone(), mask(argument, is_value || is_secret_keyword(name)))
    });
    Call { function: call.function.clone(), args: args.collect(), kwargs: kwargs.collect() }
}

/// A copy without the values of secret names, at any depth, and without the secrets in its texts.
pub(crate) fn masked(value: &Value) -> Value {
    match value {
        Value::String(text) => masked_text(text).into(),
        Value::Array(items) => Value::Array(items.iter().map(masked).collect()),
        Value::Object(entries) => {
            let mut entries = entries.clone();
            for (key, value) in entries.iter_mut() {
                let is_secret = is_secret_keyword(key.as_str()) || takes_secrets(key.as_str());
                *value = if is_secret { hidden(value) } else { masked(value) };
            }
            entries.into()
        }
        scalar => scalar.clone(),
    }
}

/// Keeps only the shape: keys, booleans and nulls.
fn hidden(value: &Value) -> Value {
    match value {
        Value::String(_) | Value::Number(_) => MASK.into(),
        Value::Array(items) => Value::Array(items.iter().map(hidden).collect()),
        Value::Object(entries) => {
            let mut entries = entries.clone();
            entries.values_mut().for_each(|value| *value = hidden(value));
            entries.into()
        }
        Value::Null | Value::Bool(_) => value.clone(),
    }
}

/// Hides the credentials of URLs, private keys, and what follows a secret name, as in `TOKEN=x`,
/// `"password": "x"` and `--password x`.
pub(super) fn masked_text(text: &str) -> String {
    // A keyword argument that is still text.
    if let Some((name, _)) = text.split_once('=')
        && name.chars().all(is_in_name)
        && is_secret_keyword(name)
        && !name.contains(char::is_uppercase)
    {
        return format!("{name}={MASK}");
    }
    let text = match text.split_once("PRIVATE KEY-----") {
        Some((start, _)) => format!("{start}PRIVATE KEY-----{MASK}"),
        None => text.to_owned(),
    };
    let text = if text.contains("://") { url::without_credentials(&text) } else { text };
    // Names inside a secret count too, since quotes can make its end uncertain.
    let (mut shown, mut rest, mut shown_to, mut secrets) = (String::new(), text.as_str(), 0, 0);
    while shown_to < text.len()
        && let Some(start) = rest.find(is_in_name)
    {
        let end = rest[start..].find(|c| !is_in_name(c)).map_or(rest.len(), |it| start + it);
        let name = &rest[start..end];
        rest = &rest[end..];
        let Some(value) = value_after(name, rest) else { continue };
        let value_start = text.len() - value.len();
        if value_start >= shown_to {
            shown.extend([&text[shown_to..value_start], MASK]);
        }
        secrets += 1;
        let fills_line = rest[..rest.len() - value.len()].contains(':');
        let length =
            if secrets < MAX_SECRETS { secret_length(value, fills_line) } else { value.len() };
        shown_to = shown_to.max(value_start + length);
    }
    shown + &text[shown_to..]
}

/// The text from the start of the secret on, if one follows `name`.
fn value_after<'a>(name: &str, rest: &'a str) -> Option<&'a str> {
    let unquoted = rest.trim_start_matches(['"', '\'', '\\', ' ']);
    let value = match unquoted.strip_prefix(['=', ':']) {
        // A colon also separates the steps of a grain's path.
        Some(value) if unquoted.starts_with('=') || value.starts_with([' ', '"', '\'']) => value,
        _ if name.starts_with("--") || name == "-u" || name == "Bearer" => {
            rest.strip_prefix(' ')?
        }
        _ => return None,
    };
    let value = value.trim_start_matches(' ');
    let is_secret = match name {
        // curl's `USER:PASSWORD`.
        "-u" | "--user" => value.chars().take(256).take_while(|c| *c != ' ').any(|c| c == ':'),
        _ => name == "Bearer" || name == "pillar" || is_secret_name(name),
    };
    (is_secret && !value.is_empty()).then_some(value)
}

/// A secret is a shell's word, a string in JSON, or else with `fills_line` the rest of its line.
fn secret_length(value: &str, fills_line: bool) -> usize {
    if value.starts_with(['{', '[', '|', '>']) {
        return value.len();
    }
    let is_quoted = value.starts_with(['"', '\'']);
    let (mut quote, mut is_escaped) = (None::<char>, false);
    let is_end = |c: char| {
        match quote {
            _ if is_escaped => is_escaped = false,
            _ if c == '\\' => is_escaped = true,
            Some(open) => quote = Some(open).filter(|open| *open != c),
            None if matches!(c, '"' | '\'') => quote = Some(c),
            None if fills_line && !is_quoted => return c == '\n',
            None => return c.is_whitespace() || (fills_line && matches!(c, ',' | '}')),
        }
        false
    };
    value.find(is_end).unwrap_or(value.len())
}

fn first_secret(function: &str) -> Option<usize> {
    let listed = SECRET_POSITIONS.iter().find(|(name, _)| *name == function);
    match function.split_once('.')? {
        _ if listed.is_some() => listed.map(|(_, first)| *first),
        // From `stdin` on.
        ("cmd", _) => Some(2),
        // As in `shadow.set_password NAME PASSWORD`.
        (_, name) => has_secret_part(name).then_some(1),
    }
}

/// Whether the text names a function that is mainly given secrets.
fn takes_secrets(text: &str) -> bool {
    let is_function = text.chars().all(|c| c.is_ascii_lowercase() || "_.".contains(c));
    is_function && !text.starts_with("cmd.") && first_secret(text).is_some()
}

fn is_secret_keyword(name: &str) -> bool {
    is_among(OPAQUE_KEYWORDS, name) || is_secret_name(name)
}

fn is_secret_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let mut words = name.split(|c: char| !c.is_ascii_alphanumeric());
    has_secret_part(&name) || words.any(|word| is_among(SECRET_WORDS, word))
}

fn has_secret_part(name: &str) -> bool {
    SECRET_PARTS.split(' ').any(|part| name.contains(part))
}

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|it| it == word)
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '-')
}
