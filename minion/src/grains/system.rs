//! The grains of an operating system and its hardware, as pure functions of what a host's files
//! and `uname` say, so that they serve any host whose texts can be fetched.

use std::collections::HashMap;

use brine_wire::value::{Map, Value, json};

use super::object;

/// What `uname` prints with `-s`, `-n`, `-r`, `-v` and `-m`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Uname<'a> {
    pub(crate) kernel: &'a str,
    pub(crate) nodename: &'a str,
    pub(crate) release: &'a str,
    pub(crate) version: &'a str,
    pub(crate) machine: &'a str,
}

/// The files in /etc that name a distribution. One that is missing is empty.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Releases<'a> {
    pub(crate) os_release: &'a str,
    pub(crate) lsb_release: &'a str,
    pub(crate) centos_release: &'a str,
}

/// The `ID`s whose `os` is not simply their `NAME` without "Linux".
const NAMES: [(&str, &str); 10] = [
    ("almalinux", "AlmaLinux"),
    ("amzn", "Amazon"),
    ("linuxmint", "Mint"),
    ("ol", "OEL"),
    ("opensuse", "SUSE"),
    ("pop", "Pop"),
    ("rhel", "RedHat"),
    ("sled", "SUSE"),
    ("sles", "SUSE"),
    ("photon", "VMware Photon OS"),
];

/// The `os_family` that each word of `ID` or `ID_LIKE` stands for.
const FAMILIES: [(&[&str], &str); 5] = [
    (&["debian", "ubuntu"], "Debian"),
    (&["rhel", "fedora", "centos", "amzn", "photon", "openEuler"], "RedHat"),
    (&["suse", "opensuse", "sles"], "Suse"),
    (&["arch"], "Arch"),
    (&["gentoo"], "Gentoo"),
];

pub(crate) fn kernel(uname: &Uname<'_>) -> Map {
    object(json!({
        "kernel": uname.kernel,
        "nodename": uname.nodename,
        "kernelrelease": uname.release,
        "kernelversion": uname.version,
        "cpuarch": uname.machine,
    }))
}

/// `os` and its relatives. `machine` is what `uname -m` prints.
pub(crate) fn distribution(releases: &Releases<'_>, machine: &str) -> Map {
    let fields = assignments(releases.os_release);
    let field = |key: &str| fields.get(key).map(String::as_str);
    let lsb = lsb_fields(releases, &fields);
    let from_lsb = |key: &str| lsb.get(key).and_then(Value::as_str);

    let id = field("ID").unwrap_or("linux");
    let name = field("NAME").or(from_lsb("lsb_distrib_id")).unwrap_or("Linux").trim();
    let os = match NAMES.iter().find(|(known, _)| id.split(['-', '_']).next() == Some(known)) {
        Some((_, os)) => (*os).to_owned(),
        None => name.replace(" GNU/Linux", "").replace(" Linux", ""),
    };
    let family = [id]
        .into_iter()
        .chain(field("ID_LIKE").unwrap_or("").split_whitespace())
        .find_map(|like| FAMILIES.iter().find(|(ids, _)| ids.contains(&like)))
        .map_or(os.as_str(), |(_, family)| family);
    let fullname = match id {
        "opensuse-leap" => "Leap",
        _ => name,
    };
    // CentOS Linux has its minor version in a file of its own.
    let release = releases
        .centos_release
        .strip_prefix("CentOS Linux release ")
        .and_then(|rest| rest.split_whitespace().next())
        .or(from_lsb("lsb_distrib_release"))
        .unwrap_or("");
    let codename = match (id, from_lsb("lsb_distrib_codename")) {
        ("rhel", _) => field("VERSION").and_then(in_parentheses),
        (_, codename) => codename,
    };

    let parts: Vec<_> = release.split('.').map(number_or_text).collect();
    let major = release.split('.').next().unwrap_or("");
    let finger = match os.as_str() {
        "Debian" | "Raspbian" | "AlmaLinux" => format!("{os}-{major}"),
        "Ubuntu" | "Pop" | "NixOS" => format!("{fullname}-{release}"),
        _ => format!("{fullname}-{major}"),
    };
    let mut grains = object(json!({
        "os": os,
        "os_family": family,
        "osfullname": fullname,
        "osrelease": release,
        "osrelease_info": parts,
        "oscodename": codename.unwrap_or(""),
        "osfinger": finger,
        "osarch": if family == "Debian" { debian_architecture(machine) } else { machine },
    }));
    if parts[0].is_number() {
        grains.insert("osmajorrelease", parts[0].clone());
    }
    grains.extend(lsb);
    grains
}

/// The grains of /proc/cpuinfo.
pub(crate) fn processors(cpuinfo: &str) -> Map {
    let (mut count, mut model, mut flags) = (0_u64, "Unknown", "");
    for (key, value) in labelled(cpuinfo) {
        match key {
            "processor" => count += 1,
            "# processors" => count = value.parse().unwrap_or(count),
            "vendor_id" | "model name" | "cpu" => model = value,
            "flags" | "Features" => flags = value,
            _ => {}
        }
    }
    let flags: Vec<_> = flags.split_whitespace().collect();
    object(json!({"num_cpus": count, "cpu_model": model, "cpu_flags": flags}))
}

/// The grains of /proc/meminfo, in MiB.
pub(crate) fn memory(meminfo: &str) -> Map {
    let mebibytes = |wanted| {
        let (_, value) = labelled(meminfo).find(|&(key, _)| key == wanted)?;
        Some(value.split_whitespace().next()?.parse::<u64>().ok()? / 1024)
    };
    object(json!({
        "mem_total": mebibytes("MemTotal").unwrap_or(0),
        "swap_total": mebibytes("SwapTotal").unwrap_or(0),
    }))
}

/// The `lsb_distrib_*` grains: those of lsb-release, or else their like from os-release.
fn lsb_fields(releases: &Releases<'_>, os_release: &HashMap<&str, String>) -> Map {
    let lsb_release = assignments(releases.lsb_release);
    let own = |key: &str| lsb_release.get(key).map(String::as_str);
    let field = |key: &str| os_release.get(key).map(String::as_str);
    let pretty = field("PRETTY_NAME").map(|pretty| match field("ID") {
        Some("rocky" | "almalinux") => in_parentheses(pretty).unwrap_or(pretty),
        _ => pretty,
    });
    let (id, release, codename) = match own("DISTRIB_ID") {
        Some(id) => {
            (Some(id), own("DISTRIB_RELEASE").or(field("VERSION_ID")), own("DISTRIB_CODENAME"))
        }
        None => (field("NAME"), field("VERSION_ID"), field("VERSION_CODENAME").or(pretty)),
    };
    [
        ("id", id),
        ("release", release),
        ("codename", codename),
        ("description", own("DISTRIB_DESCRIPTION")),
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

/// Reads lines of `key : value`.
fn labelled(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .map(|(key, value)| (key.trim(), value.trim()))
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Each os-release, and the grains of [`summary`] as Salt gives them.
    const DISTRIBUTIONS: &[(&str, &str)] = &[
        (
            "ID=debian\nNAME='Debian GNU/Linux'\nVERSION_ID='12'\nVERSION_CODENAME=bookworm",
            "Debian|Debian|Debian GNU/Linux|12|bookworm|Debian-12",
        ),
        (
            "ID='rhel'\nID_LIKE='fedora'\nNAME='Red Hat Enterprise Linux'\n\
             VERSION='9.4 (Plow)'\nVERSION_ID='9.4'\nPRETTY_NAME='Red Hat Enterprise Linux 9.4 (Plow)'",
            "RedHat|RedHat|Red Hat Enterprise Linux|9.4|Plow|Red Hat Enterprise Linux-9",
        ),
        (
            "ID='rocky'\nID_LIKE='rhel centos fedora'\nNAME='Rocky Linux'\n\
             VERSION_ID='9.4'\nPRETTY_NAME='Rocky Linux 9.4 (Blue Onyx)'",
            "Rocky|RedHat|Rocky Linux|9.4|Blue Onyx|Rocky Linux-9",
        ),
        (
            "ID='almalinux'\nID_LIKE='rhel centos fedora'\nNAME='AlmaLinux'\n\
             VERSION_ID='8.10'\nPRETTY_NAME='AlmaLinux 8.10 (Cerulean Leopard)'",
            "AlmaLinux|RedHat|AlmaLinux|8.10|Cerulean Leopard|AlmaLinux-8",
        ),
        (
            "ID='centos'\nID_LIKE='rhel fedora'\nNAME='CentOS Stream'\n\
             VERSION_ID='9'\nPRETTY_NAME='CentOS Stream 9'",
            "CentOS Stream|RedHat|CentOS Stream|9|CentOS Stream 9|CentOS Stream-9",
        ),
        (
            "ID='ol'\nID_LIKE='fedora'\nNAME='Oracle Linux Server'\n\
             VERSION_ID='9.4'\nPRETTY_NAME='Oracle Linux Server 9.4'",
            "OEL|RedHat|Oracle Linux Server|9.4|Oracle Linux Server 9.4|Oracle Linux Server-9",
        ),
        (
            "ID=fedora\nNAME='Fedora Linux'\nVERSION_ID=40\nVERSION_CODENAME=''",
            "Fedora|RedHat|Fedora Linux|40||Fedora Linux-40",
        ),
        (
            "ID='amzn'\nID_LIKE='fedora'\nNAME='Amazon Linux'\n\
             VERSION_ID='2023'\nPRETTY_NAME='Amazon Linux 2023'",
            "Amazon|RedHat|Amazon Linux|2023|Amazon Linux 2023|Amazon Linux-2023",
        ),
        (
            "ID='sles'\nID_LIKE='suse'\nNAME='SLES'\n\
             VERSION_ID='15.6'\nPRETTY_NAME='SUSE Linux Enterprise Server 15 SP6'",
            "SUSE|Suse|SLES|15.6|SUSE Linux Enterprise Server 15 SP6|SLES-15",
        ),
        (
            "ID='opensuse-leap'\nID_LIKE='suse opensuse'\nNAME='openSUSE Leap'\n\
             VERSION_ID='15.6'\nPRETTY_NAME='openSUSE Leap 15.6'",
            "SUSE|Suse|Leap|15.6|openSUSE Leap 15.6|Leap-15",
        ),
        (
            "ID=arch\nNAME='Arch Linux'\nPRETTY_NAME='Arch Linux'\nBUILD_ID=rolling",
            "Arch|Arch|Arch Linux||Arch Linux|Arch Linux-",
        ),
        (
            "ID=alpine\nNAME='Alpine Linux'\n\
             VERSION_ID=3.20.3\nPRETTY_NAME='Alpine Linux v3.20'",
            "Alpine|Alpine|Alpine Linux|3.20.3|Alpine Linux v3.20|Alpine Linux-3",
        ),
    ];

    fn summary(releases: &Releases<'_>) -> String {
        let grains = distribution(releases, "x86_64");
        let keys = ["os", "os_family", "osfullname", "osrelease", "oscodename", "osfinger"];
        keys.map(|key| grains[key].as_str().unwrap()).join("|")
    }

    #[test]
    fn the_main_distributions_have_salts_names() {
        for (os_release, expected) in DISTRIBUTIONS {
            assert_eq!(summary(&Releases { os_release, ..Releases::default() }), *expected);
        }
        let centos = Releases {
            os_release: "ID=centos\nNAME='CentOS Linux'\nVERSION_ID=7\nPRETTY_NAME='CentOS Linux 7 (Core)'",
            lsb_release: "",
            centos_release: "CentOS Linux release 7.9.2009 (Core)",
        };
        let expected = "CentOS|RedHat|CentOS Linux|7.9.2009|CentOS Linux 7 (Core)|CentOS Linux-7";
        assert_eq!(summary(&centos), expected);
        assert_eq!(summary(&Releases::default()), "Linux|Linux|Linux|||Linux-");
    }

    #[test]
    fn ubuntu_has_its_whole_release_in_its_finger() {
        let releases = Releases {
            os_release: "# note\nNAME=\"Ubuntu\"\nID=ubuntu\nID_LIKE=debian\nVERSION_ID=\"24.04\"\n",
            lsb_release: "DISTRIB_ID=Ubuntu\nDISTRIB_RELEASE=24.04\nDISTRIB_CODENAME=noble\n\
                          DISTRIB_DESCRIPTION=\"Ubuntu \\\"LTS\\\"\"\n",
            centos_release: "",
        };
        let expected = json!({
            "os": "Ubuntu", "os_family": "Debian", "osfullname": "Ubuntu", "osrelease": "24.04",
            "osrelease_info": [24, 4], "osmajorrelease": 24, "oscodename": "noble",
            "osfinger": "Ubuntu-24.04", "osarch": "arm64", "lsb_distrib_id": "Ubuntu",
            "lsb_distrib_release": "24.04", "lsb_distrib_codename": "noble",
            "lsb_distrib_description": "Ubuntu \"LTS\"",
        });
        assert_eq!(distribution(&releases, "aarch64"), object(expected));
    }

    #[test]
    fn processors_and_memory_are_counted() {
        let x86 = "processor\t: 0\nvendor_id\t: AuthenticAMD\nmodel name\t: AMD EPYC\nflags\t: fpu de\n\n";
        let expected = json!({"num_cpus": 2, "cpu_model": "AMD EPYC", "cpu_flags": ["fpu", "de"]});
        assert_eq!(processors(&x86.repeat(2)), object(expected));
        let expected = json!({"num_cpus": 1, "cpu_model": "Unknown", "cpu_flags": ["fp", "asimd"]});
        assert_eq!(processors("processor : 0\nFeatures : fp asimd\n"), object(expected));
        let expected = json!({"mem_total": 24102, "swap_total": 0});
        assert_eq!(memory("MemTotal:   24680800 kB\nMemFree: 1 kB\n"), object(expected));
    }
}
