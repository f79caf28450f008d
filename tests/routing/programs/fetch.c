/* fetch HOST: prints the web server's answer. It is linked statically against musl, which has its own resolver. */
#include <netdb.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

int main(int count, char **words) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    char answer[1000];
    if (count != 2 || getaddrinfo(words[1], "80", &hints, &found)) return 2;
    int sock = socket(found->ai_family, SOCK_STREAM, 0);
    if (connect(sock, found->ai_addr, found->ai_addrlen) || write(sock, "GET / HTTP/1.0\r\n\r\n", 18) != 18) return 3;
    for (ssize_t size; (size = read(sock, answer, sizeof answer)) > 0;) fwrite(answer, 1, size, stdout);
    return 0;
}
