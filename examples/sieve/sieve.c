/* Counts primes in a table of a given size: a build whose test really uses memory and a core. */
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    size_t limit = (argc > 1 ? strtoul(argv[1], NULL, 10) : 1) << 20;
    char *composite = calloc(limit, 1);
    if (composite == NULL) {
        perror("sieve");
        return 1;
    }
    size_t primes = 0;
    for (size_t n = 2; n < limit; n++) {
        if (composite[n]) continue;
        primes++;
        if (n > limit / n) continue;
        for (size_t multiple = n * n; multiple < limit; multiple += n) composite[multiple] = 1;
    }
    printf("%zu primes below %zu\n", primes, limit);
    return 0;
}
