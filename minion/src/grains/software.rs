//! Grains about the host's boot, locale, systemd and Python.

use std::path::Path;
use std::{env, fs};

use brine_runtime::process::which;
use brine_states::time_zone;
use brine_wire::value::{Map, Value, json};
use jiff::Timestamp;

use super::machine::Machine;
use super::{object, programs};

const PYTHON: &str = "/usr/bin/python3";

/// The Python whose behaviour Brine's templates have.
const TEMPLATE_PYTHON: (u8, u8) = (3, 11);

pub(super) fn grains(host: Machine<'_>) -> Map {
    let variables = host.0.join("sys/firmware/efi/efivars");
    let secure_boot = fs::read(variables.join("SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"));
    let mut grains = object(json!({
        "efi": variables.exists(),
        "efi-secure-boot": secure_boot.is_ok_and(|bytes| bytes.ends_with(&[1])),
        "locale_info": locale(),
        "ps": "ps -efHww",
        "transactional": which("transactional-update".as_ref()).is_some(),
        "pythonexecutable": PYTHON,
        "pythonversion": python_version(),
        // Trees put patches for Salt under this path, so it is one where they do no harm.
        "saltpath": "/usr/lib/brine",
    }));
    grains.extend(
        host.text(&["proc/cmdline"]).map(|text| ("kernelparams", kernel_parameters(&text))),
    );
    grains.extend(host.text(&["proc/mdstat"]).map(|text| ("mdadm", raid_devices(&text))));
    grains
}

/// Reads the version from the name of the program, such as `python3.11`, so that none is started.
fn python_version() -> Value {
    let installed = Path::new(PYTHON).canonicalize().ok().and_then(|program| {
        let (major, minor) = program.to_str()?.rsplit_once("python")?.1.split_once('.')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    });
    let (major, minor) = installed.unwrap_or(TEMPLATE_PYTHON);
    json!([major, minor, 0, "final", 0])
}

fn locale() -> Value {
    let set = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let name = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(set).unwrap_or_default();
    let name = name.split('@').next().unwrap_or_default();
    // Python takes the C locale for American English in UTF-8.
    let (language, encoding) = match name.split_once('.').unwrap_or((name, "UTF-8")) {
        ("" | "C" | "POSIX", _) => ("en_US", "UTF-8"),
        (language, "utf8" | "utf-8" | "UTF8") => (language, "UTF-8"),
        other => other,
    };
    let zone = time_zone::local().to_offset_info(Timestamp::now()).abbreviation().to_owned();
    json!({
        "defaultlanguage": language,
        "defaultencoding": encoding,
        "detectedencoding": encoding.to_lowercase(),
        "timezone": zone,
    })
}

/// Pairs of a name and its value, which is null for a bare word.
fn kernel_parameters(line: &str) -> Value {
    let mut is_quoted = false;
    let words = line.split(|c| {
        is_quoted ^= c == '"';
        c == ' ' && !is_quoted
    });
    let pair = |word: &str| match word.replace('"', "").split_once('=') {
        Some((name, value)) => json!([name, value]),
        None => json!([word, null]),
    };
    words.filter(|word| !word.is_empty()).map(pair).collect()
}

fn raid_devices(mdstat: &str) -> Value {
    let names = mdstat.lines().filter_map(|line| Some(line.split_once(" : ")?.0));
    let mut devices = Vec::from_iter(names.filter(|name| *name != "Personalities"));
    devices.sort_unstable();
    devices.into()
}

/// The `systemd` grain, if systemd is the init system.
pub(super) fn systemd(host: Machine<'_>, data_dir: &Path) -> Option<Value> {
    let is_booted = host.0.join("run/systemd/system").exists();
    let text = is_booted.then(|| programs::output(data_dir, "systemctl", &["--version"]))??;
    let mut lines = text.strip_prefix("systemd ")?.lines();
    let (version, features) = (lines.next()?.split(' ').next()?, lines.next()?);
    Some(json!({"version": version, "features": features}))
}
