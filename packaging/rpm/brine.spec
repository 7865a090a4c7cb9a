# One package, for the role that packaging/rpm/pack names. It uses no distribution's macros, so that
# the same RPM installs on Red Hat and SUSE.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global unit brine-%{role}.service

Name: brine-%{role}
Version: %{brine_version}
Release: 1
License: Apache-2.0

%if "%{role}" == "master"
%global settings_group brine
Summary: Master that runs commands and states on a fleet
Requires(pre): coreutils /usr/sbin/groupadd /usr/sbin/useradd
Provides: user(brine) group(brine)
Recommends: git-core /usr/bin/ssh
Suggests: python3

%description
Brine is a master and minion in the manner of SaltStack. This package has the
service brine-master and its clients brine, brine-cp, brine-key and brine-run.

%pre
set -e
%include %{packaging}/master/create-user
%else
%global settings_group root
Summary: Minion that lets Brine's masters manage this host
Recommends: /usr/bin/curl bzip2 xz zstd
Suggests: python3
OrderWithRequires: brine-master

%description
Brine is a master and minion in the manner of SaltStack. This package has the
service brine-minion and the one-shot command brine-call.
%endif

%install
mkdir -p "%{buildroot}"
cp -a "%{staged}/." "%{buildroot}"

%post
[ ! -d /run/systemd/system ] || systemctl daemon-reload || true
if [ "$1" -gt 1 ]; then
    # An upgrade keeps what the operator has chosen.
    [ ! -d /run/systemd/system ] || systemctl try-restart %{unit} ||
        echo "%{unit} did not start; see: journalctl -u %{unit}"
elif [ ! -e /usr/bin/brine-master ]; then
    # Without settings a minion would obey whichever user of this host first listens on the master's port.
    echo "Set master in /etc/brine/minion, and then run: systemctl enable --now brine-minion"
else
    systemctl --quiet enable %{unit} || true
    [ ! -d /run/systemd/system ] || systemctl start %{unit} ||
        echo "%{unit} did not start; see: journalctl -u %{unit}"
fi

%preun
if [ "$1" = 0 ]; then
    [ ! -d /run/systemd/system ] || systemctl stop %{unit} || true
    systemctl --quiet disable %{unit} || true
fi

%postun
# Keys and stored data stay: nothing could make them again.
[ ! -d /run/systemd/system ] || systemctl daemon-reload || true

%files
%defattr(-, root, root, -)
/usr/bin/*
/usr/lib/systemd/system/%{unit}
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/man/man1/*
%doc /usr/share/doc/%{name}
%dir /etc/brine
%config(noreplace) %attr(640, root, %{settings_group}) /etc/brine/%{role}
%dir %attr(750, root, %{settings_group}) /etc/brine/%{role}.d
