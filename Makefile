# make build   the command, the library and the Slurm plugin, in target/release
# make demo    runs an MPI program on simulated nodes
# make test    every test, with real MPI libraries, UCX and a multi-node Slurm; ONLY='--test cluster faults' narrows it
# make bench   races rollcall against its rivals, and rewrites docs/performance.md; ONLY='steps rounds' narrows it
#
# Each installs what it lacks, and says so first. test and bench make network namespaces, so they use sudo.

export PATH := $(or $(CARGO_HOME),$(HOME)/.cargo)/bin:$(PATH)
CARGO = cargo
FEATURES = system-tests
target := $(or $(CARGO_TARGET_DIR),target)
as_root := $(if $(filter 0,$(shell id -u)),,scripts/as-root)

.PHONY: build demo test bench

build: needs-build
	$(CARGO) build --locked --release

demo: needs-demo build
	mpicc.openmpi examples/mpi_hello.c -o $(target)/mpi_hello
	OMPI_MCA_pml=ob1 OMPI_MCA_btl=^ofi,openib,uct OMPI_MCA_btl_tcp_if_include=lo \
		$(target)/release/rollcall run -n 6 --simulate-nodes 3 --report=yes $(target)/mpi_hello

# `cargo test` alone would not build the plugin.
test: needs-test
	$(CARGO) build --locked --features $(FEATURES) --lib --bins --tests
	$(CARGO) test --locked --features $(FEATURES) --no-fail-fast \
		$(if $(as_root),--config 'target."cfg(unix)".runner = "$(CURDIR)/$(as_root)"') $(ONLY)

# The simulation changes the features of the library's dependencies, so one command builds it with the rest.
simulation = $(if $(filter scale,$(or $(ONLY),scale)),--bench scale)
bench: needs-bench
	$(CARGO) build --locked --release --lib --bins $(simulation)
	$(as_root) scripts/install-clients $(if $(filter daemon,$(or $(ONLY),daemon)),--intel)
	$(if $(simulation),$(CARGO) bench --locked $(simulation) >$(target)/release/scale.csv)
	$(as_root) /usr/bin/python3 -B benches $(target)/release $(ONLY)

needs-%:
	@scripts/install-packages $*
	@scripts/install-rust

include packaging/install.mk
