# make install     into PREFIX (/usr/local), staged under DESTDIR; SLURM_PLUGIN_DIR chooses where the plugin goes
# make uninstall   removes what make install put there, given the same variables
# make deb         a Debian package, in target/
#
# BUILT names a directory of finished binaries to take, and then nothing is built.

PREFIX = /usr/local
LIBDIR = $(PREFIX)/lib
# Where a Slurm that was built with the same prefix looks.
SLURM_PLUGIN_DIR = $(LIBDIR)/slurm
BUILT = $(target)/release

version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
soname = librollcall.so.0
root = $(DESTDIR)$(PREFIX)
libraries = $(DESTDIR)$(LIBDIR)
plugin = $(DESTDIR)$(SLURM_PLUGIN_DIR)/mpi_pmix_rollcall.so
completions.bash = share/bash-completion/completions/rollcall
completions.fish = share/fish/vendor_completions.d/rollcall.fish
completions.zsh = share/zsh/site-functions/_rollcall
shells = bash fish zsh
pages = rollcall rollcall-run rollcall-doctor rollcall-bench rollcall-completions rollcall-manual

# After `make build`, `sudo make install` must not build again: root may have no Rust.
binaries := $(if $(filter command line,$(origin BUILT))$(and $(SUDO_USER),$(wildcard $(BUILT)/rollcall)),,build)
refresh_loader = [ -n "$(DESTDIR)" ] || [ "$$(id -u)" != 0 ] || ldconfig

.PHONY: install uninstall deb

install: $(binaries)
	install -D -m 755 "$(BUILT)/rollcall" "$(root)/bin/rollcall"
	install -D -m 644 "$(BUILT)/librollcall.so" "$(libraries)/librollcall.so.$(version)"
	ln -sf librollcall.so.$(version) "$(libraries)/$(soname)"
	ln -sf $(soname) "$(libraries)/librollcall.so"
	install -D -m 644 include/rollcall.h "$(root)/include/rollcall.h"
	install -D -m 644 "$(BUILT)/libmpi_pmix_rollcall.so" "$(plugin)"
	sed -e 's|@PREFIX@|$(PREFIX)|; s|@LIBDIR@|$(LIBDIR)|; /^[a-z]*=/s| |\\ |g; s|@VERSION@|$(version)|' packaging/rollcall.pc.in \
		| install -D -m 644 /dev/stdin "$(libraries)/pkgconfig/rollcall.pc"
	install -d $(foreach shell,$(shells),"$(root)/$(dir $(completions.$(shell)))") "$(root)/share/man/man1" "$(root)/share/man/man7"
	umask 022 $(foreach shell,$(shells),&& "$(BUILT)/rollcall" completions $(shell) >"$(root)/$(completions.$(shell))")
	umask 022 && "$(BUILT)/rollcall" manual "$(root)/share/man/man1"
	mv -f "$(root)/share/man/man1/rollcall-slurm.7" "$(root)/share/man/man7"
	$(refresh_loader)
	@[ -n "$(DESTDIR)" ] || echo "For srun --mpi=pmix_rollcall, PluginDir in slurm.conf must include $(SLURM_PLUGIN_DIR). rollcall doctor checks it."

uninstall:
	rm -f "$(root)/bin/rollcall" "$(root)/include/rollcall.h" "$(plugin)"
	rm -f $(foreach file,librollcall.so $(soname) librollcall.so.$(version) pkgconfig/rollcall.pc,"$(libraries)/$(file)")
	rm -f $(foreach shell,$(shells),"$(root)/$(completions.$(shell))")
	rm -f $(foreach page,$(pages),"$(root)/share/man/man1/$(page).1") "$(root)/share/man/man7/rollcall-slurm.7"
	$(refresh_loader)

deb: $(binaries) $(if $(binaries),needs-deb)
	MAKE="$(MAKE)" packaging/deb "$(BUILT)" $(version) "$(target)"
