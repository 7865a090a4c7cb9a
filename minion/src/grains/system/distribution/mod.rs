//! The grains that name a distribution and its release.

#[cfg(test)]
mod tests;

use std::collections::HashMap;

use brine_wire::value::{Map, Value, json};

use crate::grains::object;

/// The contents of the files in /etc that identify a distribution. A missing file is empty.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct ReleaseFiles<'a> {
    pub(crate) os_release: &'a str,
    pub(crate) lsb_release: &'a str,
    pub(crate) centos_release: &'a str,
}

/// `NAME` prefixes and their `os` grain, where that is not just the name without "Linux".
const NAMES: [(&str, &str); 14] = [
    ("Alibaba Cloud", "Alinux"),
    ("AlmaLinux", "AlmaLinux"),
    ("Amazon Linux", "Amazon"),
    ("Astra Linux (Orel)", "AstraLinuxCE"),
    ("Astra Linux (Smolensk)", "AstraLinuxSE"),
    ("CloudLinux", "CloudLinux"),
    ("Fedora Remix", "Fedora"),
    ("Linux Mint", "Mint"),
    ("Oracle Linux", "OEL"),
    ("Pop!_OS", "Pop"),
    ("Red Hat Enterprise", "RedHat"),
    ("Scientific", "ScientificLinux"),
    ("SLES Expanded", "RES"),
    ("void", "Void"),
];

/// Each `os_family`, and the values of `os`, `ID` and `ID_LIKE` that map to it, ignoring case.
const FAMILIES: [(&str, &str); 5] = [
    (
        "Debian",
        "debian,ubuntu,antix,astra,cumulus,deepin,devuan,elementary,kali,linaro,linuxmint,mendel,\
         neon,osmc,parrot,pop,raspbian,trisquel,turnkey,univention",
    ),
    (
        "RedHat",
        "rhel,fedora,centos,alinux,almalinux,alt,alteros,amzn,cloudlinux,ol,openeuler,ovs,photon,\
         red os,res,rocky,sangoma,scientificlinux,virtuozzo,xcp-ng,xenserver",
    ),
    ("Suse", "suse,opensuse,sles,sled,sles_sap,alfalinux"),
    ("Arch", "arch,antergos,arch arm,endeavouros,manjaro,manjaro arm"),
    ("Gentoo", "gentoo,funtoo"),
];

#[derive(Clone, Copy)]
pub(crate) enum PackageManager {
    Dpkg,
    Rpm,
}

/// Returns `os` and related grains, which [`add_packaging_grains`] completes. `machine` is the
/// output of `uname -m`.
pub(crate) fn distribution(releases: &ReleaseFiles<'_>, machine: &str) -> Map {
    let fields = assignments(releases.os_release);
    let field = |key: &str| fields.get(key).map(String::as_str);
    let lsb = lsb_fields(releases, &fields);
    let from_lsb = |key: &str| lsb.get(key).and_then(Value::as_str);

    let id = field("ID").unwrap_or("linux");
    let name = field("NAME").or(from_lsb("lsb_distrib_id")).unwrap_or("Linux").trim();
    let vendor = field("CPE_NAME").and_then(|cpe| cpe.split(':').find(|it| it.ends_with("suse")));
    let is_suse =
        vendor.is_some() || ["sles", "sled", "opensuse"].iter().any(|it| id.starts_with(it));
    let os = match NAMES.iter().find(|(start, _)| name.starts_with(start)) {
        Some((_, os)) => (*os).to_owned(),
        None if is_suse => "SUSE".into(),
        None => name.replace(" GNU/Linux", "").replace(" Linux", "").replace(" LINUX", ""),
    };
    let family_of = |word: &str| {
        FAMILIES.iter().find(|(_, words)| words.split(',').any(|it| it.eq_ignore_ascii_case(word)))
    };
    let family = ([os.as_str(), id].into_iter())
        .chain(field("ID_LIKE").unwrap_or("").split_whitespace())
        .find_map(family_of)
        .map_or(os.as_str(), |(family, _)| family);
    // SUSE Linux Micro 6.2 identifies as SLES 16, and puts its real name and version in these
    // fields.
    let product = field("SUSE_SUPPORT_PRODUCT").zip(field("SUSE_SUPPORT_PRODUCT_VERSION"));
    let fullname = match (name, product) {
        (_, Some(("SUSE Linux Micro", _))) => "SL-Micro",
        ("openSUSE Leap", _) => "Leap",
        _ if field("VERSION") == Some("Tumbleweed") => "Tumbleweed",
        _ => name,
    };
    // CentOS Linux has its minor version in a file of its own.
    let release = (releases.centos_release.strip_prefix("CentOS Linux release "))
        .and_then(|rest| rest.split_whitespace().next())
        .or(product.map(|(_, version)| version))
        .or(from_lsb("lsb_distrib_release"))
        .or_else(|| field("PRETTY_NAME")?.split(' ').find(|word| is_version(word)))
        .unwrap_or("");
    let codename = match (product, from_lsb("lsb_distrib_codename").unwrap_or("")) {
        (Some((name, version)), _) => {
            field("SUSE_PRETTY_NAME").map_or_else(|| format!("{name} {version}"), str::to_owned)
        }
        (_, codename) if codename.contains("Red Hat") => {
            field("VERSION").and_then(in_parentheses).unwrap_or("").to_owned()
        }
        (_, codename) => codename.to_owned(),
    };

    let mut grains = object(json!({
        "os": os,
        "os_family": family,
        "osfullname": fullname,
        "oscodename": codename,
        "osarch": if family == "Debian" { debian_architecture(machine) } else { machine },
    }));
    set_release(&mut grains, release);
    grains.extend(lsb);
    grains
}

/// Completes the grains of [`distribution`] with data from the packaging system.
///
/// The package architecture can differ from the kernel's, so `architecture` queries the package
/// manager. `debian_version` is the content of /etc/debian_version, the only file that names
/// Debian's testing release.
pub(crate) fn add_packaging_grains(
    grains: &mut Map,
    debian_version: &str,
    architecture: impl FnOnce(PackageManager) -> Option<String>,
) {
    let manager = match grains["os_family"].as_str() {
        Some("Debian") => PackageManager::Dpkg,
        Some("RedHat" | "Suse") => PackageManager::Rpm,
        _ => return,
    };
    if let Some(name) = architecture(manager).filter(|it| !it.is_empty()) {
        grains.insert("osarch", name.into());
    }
    if matches!(manager, PackageManager::Dpkg) && grains["osrelease"] == "" {
        set_release(grains, debian_version);
    }
}

/// Sets `osrelease` and, unless it is empty, the grains derived from it.
fn set_release(grains: &mut Map, release: &str) {
    grains.insert("osrelease", release.into());
    if release.is_empty() {
        return;
    }
    let parts: Vec<_> = release.split('.').map(number_or_text).collect();
    let major = release.split('.').next().unwrap_or("");
    let [os, fullname] = ["os", "osfullname"].map(|key| grains[key].as_str().unwrap_or(""));
    let finger = match os {
        "Debian" | "Raspbian" | "AlmaLinux" => format!("{os}-{major}"),
        "Ubuntu" | "Pop" | "NixOS" => format!("{fullname}-{release}"),
        _ => format!("{fullname}-{major}"),
    };
    grains.insert("osfinger", finger.into());
    if parts[0].is_number() {
        grains.insert("osmajorrelease", parts[0].clone());
    }
    grains.insert("osrelease_info", json!(parts));
}

/// Returns the `lsb_distrib_*` grains, from lsb-release or else from their equivalents in
/// os-release.
fn lsb_fields(releases: &ReleaseFiles<'_>, os_release: &HashMap<&str, String>) -> Map {
    let lsb_release = assignments(releases.lsb_release);
    let lsb_field = |key: &str| lsb_release.get(key).map(String::as_str);
    let field = |key: &str| os_release.get(key).map(String::as_str);
    let pretty = field("PRETTY_NAME").map(|pretty| match field("ID") {
        Some("rocky" | "almalinux") => in_parentheses(pretty).unwrap_or(pretty),
        _ => pretty,
    });
    let (id, release, codename) = match lsb_field("DISTRIB_ID") {
        Some(id) => (
            Some(id),
            lsb_field("DISTRIB_RELEASE").or(field("VERSION_ID")),
            lsb_field("DISTRIB_CODENAME"),
        ),
        None => (field("NAME"), field("VERSION_ID"), field("VERSION_CODENAME").or(pretty)),
    };
    [
        ("id", id),
        ("release", release),
        ("codename", codename),
        ("description", lsb_field("DISTRIB_DESCRIPTION")),
    ]
    .into_iter()
    .filter_map(|(key, value)| Some((format!("lsb_distrib_{key}"), value?.into())))
    .collect()
}

/// Reads lines of `KEY=value`, where a value may be quoted as for a shell.
fn assignments(text: &str) -> HashMap<&str, String> {
    let unquoted = |value: &str| {
        let within = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
        if let Some(literal) = within('\'') {
            return literal.to_owned();
        }
        let mut chars = within('"').unwrap_or(value).chars();
        std::iter::from_fn(|| {
            chars.next().and_then(|c| if c == '\\' { chars.next() } else { Some(c) })
        })
        .collect()
    };
    let lines = text.lines().filter_map(|line| line.trim().split_once('='));
    lines.map(|(key, value)| (key, unquoted(value))).collect()
}

fn is_version(word: &str) -> bool {
    word.split('.').all(|part| part.parse::<u64>().is_ok())
}

fn in_parentheses(text: &str) -> Option<&str> {
    Some(text.split_once('(')?.1.split_once(')')?.0)
}

fn number_or_text(part: &str) -> Value {
    part.parse::<u64>().map_or_else(|_| part.into(), Value::from)
}

fn debian_architecture(machine: &str) -> &str {
    match machine {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "i486" | "i586" | "i686" => "i386",
        "armv6l" | "armv7l" | "armv8l" => "armhf",
        "ppc64le" => "ppc64el",
        "loongarch64" => "loong64",
        other => other,
    }
}
