//! Filters on text: layout, quoting, encodings and hashes.

use std::net::IpAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use md5::Md5;
use minijinja::{State, Value};
use sha2::{Digest, Sha256, Sha512};

use super::Filters;
use crate::template::arguments::bind;
use crate::template::error::fault;
use crate::template::{Result, convert, strings};

pub(super) const FILTERS: Filters = &[
    ("base64_decode", |_, args| {
        let encoded = String::from_iter(text(args)?.split_whitespace());
        let bytes = BASE64_STANDARD.decode(encoded).map_err(|_| fault("this is not Base64"))?;
        String::from_utf8(bytes)
            .map(Value::from)
            .map_err(|_| fault("the decoded text is not UTF-8"))
    }),
    ("base64_encode", |_, args| Ok(BASE64_STANDARD.encode(text(args)?).into())),
    ("center", |state, args| {
        let (value, rest) = args.split_at(args.len().min(1));
        strings::pad(state, &text(value)?, "center", rest)
    }),
    ("indent", indent),
    ("is_ip", |_, args| Ok(address(args)?.is_some().into())),
    ("is_ipv4", |_, args| Ok(address(args)?.is_some_and(|address| address.is_ipv4()).into())),
    ("is_ipv6", |_, args| Ok(address(args)?.is_some_and(|address| address.is_ipv6()).into())),
    ("md5", hash::<Md5>),
    ("path_join", |_, args| {
        let parts = Vec::from_iter(args.iter().map(convert::text));
        let root = if parts.first().is_some_and(|first| first.starts_with('/')) { "/" } else { "" };
        let parts = parts.iter().flat_map(|part| part.split('/')).filter(|part| !part.is_empty());
        Ok(format!("{root}{}", Vec::from_iter(parts).join("/")).into())
    }),
    ("quote", |_, args| {
        let text = text(args)?;
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_@%+=:,./-".contains(c);
        let is_plain = !text.is_empty() && text.chars().all(is_plain);
        Ok(if is_plain { text } else { format!("'{}'", text.replace('\'', r#"'"'"'"#)) }.into())
    }),
    ("sha256", hash::<Sha256>),
    ("sha512", hash::<Sha512>),
    ("pprint", |state, args| paid(state, args).map(|it| minijinja::filters::pprint(it).into())),
    ("string", |state, args| paid(state, args).and_then(|_| text(args)).map(Value::from)),
    ("urlencode", |state, args| minijinja::filters::urlencode(paid(state, args)?).map(Value::from)),
];

/// The only argument, as Python prints it.
fn text(args: &[Value]) -> Result<String> {
    bind(args, ["value"])?[0].value().map(convert::text)
}

fn hash<D: Digest>(_: &mut State<'_, '_>, args: &[Value]) -> Result {
    Ok(String::from_iter(D::digest(text(args)?).iter().map(|byte| format!("{byte:02x}"))).into())
}

/// An address, with or without the length of its network.
fn address(args: &[Value]) -> Result<Option<IpAddr>> {
    let text = text(args)?;
    Ok(text.parse().ok().or_else(|| text.parse::<ipnet::IpNet>().ok().map(|net| net.addr())))
}

fn indent(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    let [value, width, first, blank] = bind(args, ["s", "width", "first", "blank"])?;
    let margin = match width.or(()).as_str() {
        Some(margin) => margin.to_owned(),
        None => " ".repeat(width.width_or(4, state)?),
    };
    let mut indented = String::new();
    for (index, line) in convert::text(value.value()?).split('\n').enumerate() {
        state.consume_fuel(margin.len() as u64 / 64)?;
        let wanted =
            if index == 0 { first.flag(false) } else { blank.flag(false) || !line.is_empty() };
        indented.extend([
            if index == 0 { "" } else { "\n" },
            if wanted { &margin } else { "" },
            line,
        ]);
    }
    Ok(indented.into())
}

/// A filter's input, once the steps for writing all of it are paid.
fn paid<'a>(state: &State<'_, '_>, args: &'a [Value]) -> Result<&'a Value> {
    let [input] = args else { return Err(minijinja::ErrorKind::TooManyArguments.into()) };
    crate::template::convert::weigh(state, input).map(|()| input)
}
