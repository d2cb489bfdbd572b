VPATH := $(dir $(lastword $(MAKEFILE_LIST)))
CFLAGS := -O2
MEBIBYTES := 100
GO := .

check: sieve
	until [ -e '$(GO)' ]; do sleep 0.05; done
	echo "compiled; this build sees $$(nproc) core(s)"
	./sieve $(MEBIBYTES)

.PHONY: check
