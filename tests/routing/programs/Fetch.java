import java.net.InetSocketAddress;
import java.net.URI;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.SocketChannel;

/** Prints the web server's answer for each host, and then connects a channel that a selector is already watching. */
public class Fetch {
    public static void main(String[] hosts) throws Exception {
        for (String host : hosts) {
            System.out.println(new String(URI.create("http://" + host + "/").toURL().openStream().readAllBytes()));
        }
        Selector selector = Selector.open();
        SocketChannel channel = SocketChannel.open();
        channel.configureBlocking(false).register(selector, SelectionKey.OP_CONNECT);
        selector.selectNow();
        if (!channel.connect(new InetSocketAddress(hosts[0], 80))) {
            selector.select();
        }
        System.out.println(channel.finishConnect());
    }
}
