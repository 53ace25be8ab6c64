/* Carries packets between the server's TUN device and the clients', over links with a rate, a queue and a delay.
 *
 *   forwarder SERVER_FD CLIENTS_FD LOSS PERIOD FACTOR EGRESS INGRESS CLIENTS CELL_SIZE [DOWN UP DELAY]...
 *
 * Rates are bytes of IP packets a second, and 0 is unlimited. Client i has the address x.x.1.(i + 1). The links of
 * the clients come first, and then two for each cell of CELL_SIZE clients, if that is not 0: its own and its backhaul.
 * A download crosses the server's egress, the backhaul, the cell and its client's link, and an upload goes the other way.
 * A byte on standard input starts the clock: in the second half of each PERIOD, clients' rates are FACTOR times as high.
 * When standard input ends, it prints how late it has been.
 */
#define _GNU_SOURCE
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define QUEUE 0.1    /* A packet that would wait longer for a link is dropped. */
#define TICK 0.00025 /* Packets that are due this close together leave in one wake-up, early as often as late. */
#define LATE 0.002
#define MOST_CLIENTS 250

typedef struct Packet {
    struct Packet *next;
    double due;
    int size, client, upward, hop;
    unsigned char bytes[1500];
} Packet;

typedef struct {
    double rate, delay, free_at;
    Packet *first, *last;
} Link;

/* The egress, the ingress, and then each of the other links down and up. */
static Link links[2 + 6 * MOST_CLIENTS];
static int link_count, clients, cell_size, hops, devices[2];
static double loss, period, factor, epoch = INFINITY, total_lateness, worst_lateness;
static long delivered, late, dropped;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

/* Times follow from the packet's own, so waking late for one hop does not delay the next. */
static void enqueue(Packet *p) {
    int from_client = p->upward ? p->hop : hops - 1 - p->hop, own = !from_client;
    int pair = own ? 1 + p->client : from_client == hops - 1 ? 0 : clients + p->client / cell_size * 2 + from_client;
    Link *link = &links[2 * pair + p->upward];
    double start = fmax(p->due, link->free_at), rate = link->rate;
    if (start - p->due > QUEUE) {
        dropped++;
        free(p);
        return;
    }
    if (own && period && start > epoch && fmod(start - epoch, period) >= period / 2) rate *= factor;
    link->free_at = start + (rate ? p->size / rate : 0);
    p->due = link->free_at + link->delay;
    p->next = NULL;
    *(link->first ? &link->last->next : &link->first) = p;
    link->last = p;
}

static void take_in(int upward) {
    for (;;) {
        Packet *p = malloc(sizeof *p);
        p->size = read(devices[upward], p->bytes, sizeof p->bytes);
        if (p->size < 20) {
            free(p);
            return;
        }
        p->client = p->bytes[upward ? 15 : 19] - 1;
        if (p->bytes[0] >> 4 != 4 || p->client < 0 || p->client >= clients || drand48() < loss) {
            free(p);
            continue;
        }
        p->upward = upward, p->hop = 0, p->due = now();
        enqueue(p);
    }
}

/* Moves on every packet that is due, and returns when the next one is. */
static double pass_on(void) {
    for (double horizon = now() + TICK / 2;;) {
        Link *next = NULL;
        for (Link *link = links; link < links + link_count; link++)
            if (link->first && (!next || link->first->due < next->first->due)) next = link;
        if (!next) return INFINITY;
        Packet *p = next->first;
        if (p->due > horizon) return p->due;
        next->first = p->next;
        if (++p->hop < hops) {
            enqueue(p);
            continue;
        }
        double lateness = now() - p->due;
        delivered++, late += lateness > LATE, total_lateness += lateness;
        worst_lateness = fmax(worst_lateness, lateness);
        if (write(devices[!p->upward], p->bytes, p->size) < 0) perror("forwarder"), exit(1);
        free(p);
    }
}

int main(int argc, char **argv) {
    clients = argc > 9 ? atoi(argv[8]) : 0;
    if (clients < 1 || clients > MOST_CLIENTS) return fputs("forwarder: 1 to 250 clients\n", stderr), 2;
    devices[0] = atoi(argv[1]), devices[1] = atoi(argv[2]);
    loss = atof(argv[3]), period = atof(argv[4]), factor = atof(argv[5]);
    links[0].rate = atof(argv[6]), links[1].rate = atof(argv[7]);
    cell_size = atoi(argv[9]), hops = cell_size > 0 ? 4 : 2;
    int pairs = clients + (cell_size > 0 ? (clients + cell_size - 1) / cell_size * 2 : 0);
    if (argc != 10 + 3 * pairs) return fputs("forwarder: each link needs two rates and a delay\n", stderr), 2;
    link_count = 2 + 2 * pairs;
    for (int i = 0; i < 2 * pairs; i++) {
        links[2 + i].rate = atof(argv[10 + i / 2 * 3 + i % 2]);
        links[2 + i].delay = atof(argv[12 + i / 2 * 3]);
    }
    srand48(getpid());
    prctl(PR_SET_TIMERSLACK, 1);
    puts("ready");
    fflush(stdout);

    struct pollfd waits[] = {{devices[0], POLLIN}, {devices[1], POLLIN}, {0, POLLIN}};
    for (char byte;;) {
        double wait = fmin(fmax(pass_on() - now(), TICK), 0.9);
        ppoll(waits, 3, &(struct timespec){0, wait * 1e9}, NULL);
        for (int upward = 0; upward < 2; upward++)
            if (waits[upward].revents) take_in(upward);
        if (waits[2].revents) {
            if (read(0, &byte, 1) < 1) break;
            epoch = now();
        }
    }
    printf("{\"packets\": %ld, \"dropped\": %ld, \"late\": %ld, \"mean_ms\": %.3f, \"worst_ms\": %.1f}\n", delivered,
           dropped, late, 1e3 * total_lateness / fmax(delivered, 1), 1e3 * worst_lateness);
}
