//! Grains read from a running host's files: firmware, disks, init system and virtualization.

use std::fs;
use std::path::Path;

use brine_wire::value::{Map, Value, json};

use super::object;

/// Each firmware grain, and its file in /sys/class/dmi/id.
const FIRMWARE: [(&str, &str); 8] = [
    ("biosvendor", "bios_vendor"),
    ("biosversion", "bios_version"),
    ("biosreleasedate", "bios_date"),
    ("boardname", "board_name"),
    ("manufacturer", "sys_vendor"),
    ("productname", "product_name"),
    ("serialnumber", "product_serial"),
    ("uuid", "product_uuid"),
];

/// Substrings of the manufacturer and product names, and the `virtual` grain that each implies.
const HYPERVISORS: [(&str, &str); 13] = [
    ("VirtualBox", "VirtualBox"),
    ("VMware", "VMware"),
    ("Microsoft Corporation Virtual Machine", "VirtualPC"),
    ("Google Compute Engine", "gce"),
    ("Amazon EC2", "Nitro"),
    ("Parallels", "Parallels"),
    ("BHYVE", "bhyve"),
    ("Xen", "xen"),
    ("KVM", "kvm"),
    ("QEMU", "kvm"),
    ("OpenStack", "kvm"),
    ("oVirt", "kvm"),
    ("RHEV", "kvm"),
];

/// A host's root directory.
#[derive(Debug, Clone, Copy)]
pub(super) struct Machine<'a>(pub(super) &'a Path);

impl Machine<'_> {
    /// The trimmed text of the first of `paths` that can be read.
    pub(super) fn text(self, paths: &[&str]) -> Option<String> {
        let bytes = paths.iter().find_map(|path| fs::read(self.0.join(path)).ok())?;
        Some(String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    /// `under_hypervisor` is whether the CPU has the `hypervisor` flag.
    pub(super) fn grains(self, under_hypervisor: bool) -> Map {
        let mut grains = self.firmware();
        let (kind, subtype) = match self.container() {
            Some(subtype) => ("container", Some(subtype)),
            None => (self.hypervisor(&grains, under_hypervisor), None),
        };
        grains.extend(object(json!({
            "virtual": kind,
            "init": self.init(),
            "disks": self.disks("1"),
            "ssds": self.disks("0"),
        })));
        let id = self.text(&["etc/machine-id", "var/lib/dbus/machine-id"]);
        for (key, value) in [("virtual_subtype", subtype), ("machine_id", id)] {
            grains.extend(value.map(|value| (key.to_owned(), value.into())));
        }
        grains
    }

    fn has(self, path: &str) -> bool {
        self.0.join(path).exists()
    }

    fn firmware(self) -> Map {
        let read = |(grain, file): (&str, &str)| {
            let text = self.text(&[&format!("sys/class/dmi/id/{file}")])?;
            Some((
                grain.to_owned(),
                if grain == "uuid" { text.to_lowercase() } else { text }.into(),
            ))
        };
        FIRMWARE.into_iter().filter_map(read).collect()
    }

    /// The container type, if the host is a container.
    fn container(self) -> Option<String> {
        let manager = self.text(&["run/host/container-manager", "run/systemd/container"]);
        let groups = self.text(&["proc/1/cgroup"]).unwrap_or_default();
        let kind = match manager.as_deref() {
            Some("lxc" | "lxc-libvirt") => "LXC",
            Some("podman") => "Podman",
            Some("docker") => "Docker",
            Some(other) => other,
            None if self.has("run/.containerenv") => "Podman",
            None if self.has(".dockerenv") || groups.contains(":/docker") => "Docker",
            None if groups.contains(":/lxc") => "LXC",
            None if groups.contains(":/kubepods") => "kubernetes",
            None => return None,
        };
        Some(kind.to_owned())
    }

    fn hypervisor(self, firmware: &Map, under_hypervisor: bool) -> &'static str {
        let name = |grain| firmware.get(grain).and_then(Value::as_str).unwrap_or("");
        let product = format!("{} {}", name("manufacturer"), name("productname"));
        let clocks =
            self.text(&["sys/devices/system/clocksource/clocksource0/available_clocksource"]);
        match HYPERVISORS.iter().find(|(words, _)| product.contains(words)) {
            // EC2 reports the same name on bare-metal instances.
            Some((_, kind)) if !product.contains(".metal") => kind,
            _ if self.text(&["sys/hypervisor/type"]).is_some_and(|kind| kind == "xen") => "xen",
            _ if clocks.is_some_and(|clocks| clocks.contains("kvm-clock")) => "kvm",
            _ if under_hypervisor => "virtual",
            _ => "physical",
        }
    }

    fn init(self) -> &'static str {
        if self.has("run/systemd/system") {
            return "systemd";
        }
        match self.text(&["proc/1/comm"]).as_deref() {
            Some("runit" | "my_init") => "runit",
            Some("supervisord") => "supervisord",
            Some("dumb-init") => "dumb-init",
            Some("tini") => "tini",
            Some("init") if self.has("run/initctl") || self.has("dev/initctl") => "sysvinit",
            _ => "unknown",
        }
    }

    /// The physical block devices whose `rotational` flag has the given value.
    fn disks(self, rotational: &str) -> Vec<String> {
        let entries = fs::read_dir(self.0.join("sys/block")).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries
            .filter(|entry| {
                // A multipath NVMe namespace is physical, although sysfs lists it as virtual.
                fs::read_link(entry.path())
                    .is_ok_and(|to| !to.starts_with("../devices/virtual/block"))
            })
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .filter(|name| {
                self.text(&[&format!("sys/block/{name}/queue/rotational")]).as_deref()
                    == Some(rotational)
            })
            .collect();
        names.sort();
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn a_server_shows_its_firmware_and_its_real_disks() {
        let root = host(&[
            ("etc/machine-id", "3d12\n"),
            ("run/systemd/system/unit", ""),
            ("sys/class/dmi/id/sys_vendor", "Dell Inc.\n"),
            ("sys/class/dmi/id/product_uuid", "4C4C-AB\n"),
            ("sys/devices/pci/sda/queue/rotational", "1\n"),
            ("sys/devices/pci/nvme0n1/queue/rotational", "0\n"),
            ("sys/devices/virtual/block/loop0/queue/rotational", "0\n"),
        ]);
        fs::create_dir(root.path().join("sys/block")).unwrap();
        for device in ["pci/sda", "pci/nvme0n1", "virtual/block/loop0"] {
            let link = root.path().join("sys/block").join(Path::new(device).file_name().unwrap());
            std::os::unix::fs::symlink(format!("../devices/{device}"), link).unwrap();
        }
        let expected = json!({
            "manufacturer": "Dell Inc.", "uuid": "4c4c-ab", "virtual": "physical", "init": "systemd",
            "disks": ["sda"], "ssds": ["nvme0n1"], "machine_id": "3d12",
        });
        assert_eq!(Machine(root.path()).grains(false), object(expected));
    }

    #[test]
    fn a_container_comes_before_the_hypervisor_under_it() {
        let kind = |files: &[_], flag| Machine(host(files).path()).grains(flag)["virtual"].clone();
        let vendor = |name| ("sys/class/dmi/id/sys_vendor", name);
        let product = |name| ("sys/class/dmi/id/product_name", name);
        assert_eq!(kind(&[vendor("QEMU"), (".dockerenv", "")], true), "container");
        assert_eq!(kind(&[vendor("QEMU")], true), "kvm");
        assert_eq!(kind(&[vendor("Amazon EC2"), product("m7g.large")], false), "Nitro");
        assert_eq!(kind(&[vendor("Amazon EC2"), product("m7g.metal")], false), "physical");
        assert_eq!(kind(&[vendor("Microsoft Corporation"), product("Surface")], false), "physical");
        assert_eq!(kind(&[], true), "virtual");
    }
}
