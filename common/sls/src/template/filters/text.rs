//! Salt's filters on text: quoting, paths, addresses, encodings and hashes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use base64::prelude::BASE64_STANDARD;
use brine_jinja::{Arguments, Error, Result, Table, Value, note_difference, spend};
use md5::Md5;
use sha2::{Digest, Sha256, Sha512};

pub(super) const FILTERS: Table = &[
    ("base64_decode", |arguments| {
        let config = GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
        let encoded = String::from_iter(text(arguments)?.split_whitespace());
        let bytes = GeneralPurpose::new(&base64::alphabet::STANDARD, config).decode(encoded);
        let bytes = bytes.map_err(|_| Error::new("this is not Base64"))?;
        String::from_utf8(bytes)
            .map(Value::from)
            .map_err(|_| Error::new("the decoded text is not UTF-8"))
    }),
    ("base64_encode", |arguments| Ok(BASE64_STANDARD.encode(text(arguments)?).into())),
    ("is_ip", |arguments| Ok(address(arguments)?.is_some().into())),
    ("is_ipv4", |arguments| Ok(address(arguments)?.is_some_and(|it| it.is_ipv4()).into())),
    ("is_ipv6", |arguments| Ok(address(arguments)?.is_some_and(|it| it.is_ipv6()).into())),
    ("md5", hash::<Md5>),
    ("sha256", hash::<Sha256>),
    ("sha512", hash::<Sha512>),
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

/// The only argument, as Python prints it.
fn text(arguments: Arguments) -> Result<String> {
    let value = arguments.one()?;
    let text =
        value.defined()?.as_encoded().map_or_else(|| value.text(), |text| Ok(text.into()))?;
    if value.as_str().is_none() && value.as_encoded().is_none() {
        note_difference("hashing or encoding something other than text, which fails in Salt");
    }
    spend(text.len()).map(|()| text.to_string())
}

fn hash<D: Digest>(arguments: Arguments) -> Result {
    Ok(String::from_iter(D::digest(text(arguments)?).iter().map(|byte| format!("{byte:02x}")))
        .into())
}

/// Parses an IP address, with an optional zone and an optional prefix length or mask. Like Python,
/// it also accepts an integer.
fn address(arguments: Arguments) -> Result<Option<IpAddr>> {
    let value = arguments.one()?;
    if let Value::Bool(_) | Value::Int(_) | Value::Big(_) = value {
        let number = value.plus(&Value::Int(0))?.text()?.parse::<u128>().ok();
        let narrow = |number: u128| u32::try_from(number).map(|it| Ipv4Addr::from(it).into());
        return Ok(number.map(|number| narrow(number).unwrap_or(Ipv6Addr::from(number).into())));
    }
    let text = value.text()?;
    let (host, network) = text.split_once('/').unwrap_or((&text, "0"));
    let address = match host.split_once('%') {
        Some((host, zone)) if !zone.is_empty() && !zone.contains('%') => {
            host.parse().ok().map(IpAddr::V6)
        }
        _ => host.parse().ok(),
    };
    let length = network.parse::<u32>().ok().filter(|_| !network.starts_with('+'));
    let is_mask = |mask: u32| mask.leading_ones() + mask.trailing_zeros() == 32;
    Ok(address.filter(|address| match (address, length, network.parse::<Ipv4Addr>()) {
        (IpAddr::V4(_), _, Ok(mask)) => is_mask(mask.into()) || is_mask(!u32::from(mask)),
        (_, Some(length), _) => length <= if address.is_ipv4() { 32 } else { 128 },
        _ => false,
    }))
}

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
fn normal_path(path: &str) -> String {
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
