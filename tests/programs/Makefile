# Builds a program against a stack:  make OUT=/var/tmp/programs /var/tmp/programs/openmpi/mpi_hello
# The stacks openmpi, mpich, pmix and pmi are Debian's. `scripts/install-clients` installs the others.
OUT ?= $(error set OUT to the folder to build in)
CFLAGS = -O2 -Wall
clients = /opt/rollcall-clients

compiler.openmpi = mpicc.openmpi
compiler.mpich = mpicc.mpich
compiler.openmpi5 = OMPI_CC=$(CC) $(clients)/openmpi5/bin/mpicc
compiler.openmpi4-pmix3 = OMPI_CC=$(CC) $(clients)/openmpi4-pmix3/bin/mpicc
compiler.mpich5 = MPICH_CC=$(CC) $(clients)/mpich5/bin/mpicc -Wl,-rpath,$(clients)/mpich5/lib

# conda-forge's libpmix comes without headers. The ABI is the standard's, so Debian's serve.
newer_pmix = $(shell pkg-config --cflags pmix) $(clients)/$1/lib/libpmix.so.2 -Wl,-rpath,$(clients)/$1/lib
libraries.pmix = $(shell pkg-config --cflags --libs pmix)
# libpmix 3 is only to be had inside Open MPI 4, whose plugin exports it.
pmix3 = $(clients)/openmpi4-pmix3/lib
libraries.pmix3 = $(shell pkg-config --cflags pmix) $(pmix3)/openmpi/mca_pmix_pmix3x.so -Wl,-rpath,$(pmix3):$(pmix3)/openmpi
libraries.pmix5 = $(call newer_pmix,openmpi5)
libraries.pmix6 = $(call newer_pmix,pmix6)
libraries.pmi = -lpmi2
libraries.intel = -I$(clients)/intel/include -L$(clients)/intel/lib -lmpi -Wl,-rpath,$(clients)/intel/lib

.SECONDEXPANSION:
$(OUT)/%: $$(notdir $$*).c $(wildcard *.h) Makefile
	@mkdir -p $(@D)
	$(or $(compiler.$(*D)),$(CC)) $(CFLAGS) $< -o $@.new $(libraries.$(*D))
	@mv $@.new $@
