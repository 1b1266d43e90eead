/* Messages between the two ranks of a job. Every call sleeps while it waits, and exits on failure. */
#include <stddef.h>

/* Returns this process's rank. */
int channel_open(void);
void channel_send(char *bytes, size_t size);
/* A channel that lends its own buffer does not copy into `bytes`. */
void channel_receive(char *bytes, size_t size);
void channel_close(void);
