use super::*;

/// The contents of an os-release file, and the [`summary`] of the grains that Salt derives from it.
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
        "ID=ol\nNAME='Oracle Linux Server'\nVERSION_ID=7.4\nPRETTY_NAME='Oracle Linux Server 7.4'",
        "OEL|RedHat|Oracle Linux Server|7.4|Oracle Linux Server 7.4|Oracle Linux Server-7",
    ),
    (
        "ID=sles_sap\nNAME=SLES_SAP\nVERSION_ID=12.2\nPRETTY_NAME='SLES for SAP 12 SP2'",
        "SUSE|Suse|SLES_SAP|12.2|SLES for SAP 12 SP2|SLES_SAP-12",
    ),
    (
        "ID=sled\nNAME=SLED\nVERSION_ID=12.3\nPRETTY_NAME='SLED 12 SP3'",
        "SUSE|Suse|SLED|12.3|SLED 12 SP3|SLED-12",
    ),
    (
        "ID=opensuse\nNAME='openSUSE Leap'\nVERSION_ID=42.3\nPRETTY_NAME='openSUSE Leap 42.3'",
        "SUSE|Suse|Leap|42.3|openSUSE Leap 42.3|Leap-42",
    ),
    (
        "ID=suse-microos\nNAME='SLE Micro'\nVERSION_ID=5.1\nPRETTY_NAME='SLE Micro 5.1'\n\
         CPE_NAME='cpe:/o:suse:suse-microos:5.1'",
        "SUSE|Suse|SLE Micro|5.1|SLE Micro 5.1|SLE Micro-5",
    ),
    (
        "ID=sles\nNAME=SLES\nVERSION_ID=16.0\nSUSE_SUPPORT_PRODUCT='SUSE Linux Micro'\n\
         SUSE_SUPPORT_PRODUCT_VERSION=6.2",
        "SUSE|Suse|SL-Micro|6.2|SUSE Linux Micro 6.2|SL-Micro-6",
    ),
    (
        "ID=rhel\nNAME='Scientific Linux'\nVERSION_ID=7.2\nPRETTY_NAME='Scientific Linux 7.2'",
        "ScientificLinux|RedHat|Scientific Linux|7.2|Scientific Linux 7.2|Scientific Linux-7",
    ),
    (
        "ID=xenenterprise\nNAME=XenServer\nPRETTY_NAME='XenServer 7.6.0'",
        "XenServer|RedHat|XenServer|7.6.0|XenServer 7.6.0|XenServer-7",
    ),
    (
        "ID=Deepin\nNAME=Deepin\nVERSION_ID=20.9\nVERSION_CODENAME=apricot",
        "Deepin|Debian|Deepin|20.9|apricot|Deepin-20",
    ),
    (
        "ID=arch\nNAME='Arch Linux'\nPRETTY_NAME='Arch Linux'\nBUILD_ID=rolling",
        "Arch|Arch|Arch Linux||Arch Linux|",
    ),
    (
        "ID=alpine\nNAME='Alpine Linux'\n\
         VERSION_ID=3.20.3\nPRETTY_NAME='Alpine Linux v3.20'",
        "Alpine|Alpine|Alpine Linux|3.20.3|Alpine Linux v3.20|Alpine Linux-3",
    ),
];

fn summary(releases: &ReleaseFiles<'_>) -> String {
    let grains = distribution(releases, "x86_64");
    let keys = ["os", "os_family", "osfullname", "osrelease", "oscodename", "osfinger"];
    keys.map(|key| grains.get(key).and_then(Value::as_str).unwrap_or("")).join("|")
}

#[test]
fn the_main_distributions_have_salts_names() {
    for (os_release, expected) in DISTRIBUTIONS {
        assert_eq!(summary(&ReleaseFiles { os_release, ..ReleaseFiles::default() }), *expected);
    }
    let centos = ReleaseFiles {
        os_release: "ID=centos\nNAME='CentOS Linux'\nVERSION_ID=7\nPRETTY_NAME='CentOS Linux 7 (Core)'",
        lsb_release: "",
        centos_release: "CentOS Linux release 7.9.2009 (Core)",
    };
    let expected = "CentOS|RedHat|CentOS Linux|7.9.2009|CentOS Linux 7 (Core)|CentOS Linux-7";
    assert_eq!(summary(&centos), expected);
    assert_eq!(summary(&ReleaseFiles::default()), "Linux|Linux|Linux|||");
}

#[test]
fn ubuntu_has_its_whole_release_in_its_finger() {
    let releases = ReleaseFiles {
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
fn the_package_manager_of_the_family_names_the_architecture() {
    let answer = |manager| match manager {
        PackageManager::Dpkg => Some("armhf".to_owned()),
        PackageManager::Rpm => Some("armv7hl".to_owned()),
    };
    for (id, expected) in [("raspbian", "armhf"), ("fedora", "armv7hl"), ("alpine", "aarch64")] {
        let releases = ReleaseFiles { os_release: &format!("ID={id}"), ..ReleaseFiles::default() };
        let mut grains = distribution(&releases, "aarch64");
        add_packaging_grains(&mut grains, "", answer);
        assert_eq!(grains["osarch"], expected);
    }
}
