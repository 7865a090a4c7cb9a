//! OS and hardware grains, as pure functions of file contents and `uname` output, so that they also
//! work for remote hosts.

mod distribution;

use brine_wire::value::{Map, json};
pub(crate) use distribution::{PackageManager, ReleaseFiles, add_packaging_grains, distribution};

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

pub(crate) fn kernel(uname: &Uname<'_>) -> Map {
    object(json!({
        "kernel": uname.kernel,
        "nodename": uname.nodename,
        "kernelrelease": uname.release,
        "kernelversion": uname.version,
        "cpuarch": uname.machine,
    }))
}

/// The grains of /proc/cpuinfo.
pub(crate) fn processors(cpuinfo: &str) -> Map {
    let (mut count, mut model, mut flags) = (0_u64, "Unknown", "");
    for (key, value) in key_values(cpuinfo) {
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
        let (_, value) = key_values(meminfo).find(|&(key, _)| key == wanted)?;
        Some(value.split_whitespace().next()?.parse::<u64>().ok()? / 1024)
    };
    object(json!({
        "mem_total": mebibytes("MemTotal").unwrap_or(0),
        "swap_total": mebibytes("SwapTotal").unwrap_or(0),
    }))
}

/// Reads lines of `key : value`.
fn key_values(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .map(|(key, value)| (key.trim(), value.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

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
